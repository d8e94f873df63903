"""Quality, time and memory of each method on the standard job, beside a peer in the same run.

    python benchmarks/quality.py --calibration wikitext2-valid.txt --text wikitext2-raw-test.txt \
        --judge judge.py --peer "peer-env/bin/python peer_gptq.py" [SETTING ...]

The judge is a scorer that shares no code with QuantUI: `JUDGE FOLDER... --source MODEL --text FILE --windows N`
prints a JSON line for each folder. The peer does the same job with another tool: `PEER MODEL FOLDER BITS`.
Run it on an idle machine.
"""

import argparse
import inspect
import json
import shlex
import sys
import tempfile
from pathlib import Path

from measure import QUANTUI, planned_job, print_table, run, weight_bytes

CHATS = Path(__file__).resolve().parents[1] / "assets" / "calibration" / "chat.jsonl"
STANDARD_JOB = "--group-size 64 --samples 32 --length 512 --no-report"
SETTINGS = {
    "rtn": "--method rtn",
    "awq": "--method awq",
    "fast": "--effort fast",
    "balanced": "--effort balanced",
    "best": "--effort best",
    "awq-fast": "--method awq --effort fast",
    "awq-best": "--method awq --effort best",
    "keep-basis": "--keep-basis",
    "3-bit": "--bits 3",
    "target-size": "--target-size",
}
PEER_BITS = {"peer": 4, "peer-3-bit": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=["peer", *list(SETTINGS)[:5]], help=str([*PEER_BITS, *SETTINGS]))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--judge", type=Path, required=True)
    parser.add_argument("--peer")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    parser.add_argument("--prose-only", action="store_true", help="skip the scores on code and on chat turns")
    args = parser.parse_args()
    if not args.peer and PEER_BITS.keys() & args.settings:
        parser.error("the peer settings need --peer")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        rows = {name: quantize(name, args, folder / name) for name in args.settings}
        for row in rows.values():
            if "peer" in rows:
                row["time/peer"] = row["seconds"] / rows["peer"]["seconds"]
        texts = {"KL": (args.text, 16)}
        if not args.prose_only:
            texts |= {"KL code": (Path(inspect.__file__), 6), "KL chat": (chat_text(args.model, Path(scratch)), 6)}
        for column, (text, windows) in texts.items():
            options = ["--source", args.model, "--text", text, "--windows", windows]
            scores = run([sys.executable, args.judge, *(folder / name for name in rows), *options]).stdout
            for score in map(json.loads, scores.splitlines()):
                rows[score["folder"]] |= {column: score["kl"]} | ({"top-1": score["top1"]} if column == "KL" else {})
        if "balanced" in rows:
            command = [*QUANTUI, "eval", folder / "balanced", "--text", args.text, "--json"]
            rows["balanced"]["KL by eval"] = run(command).json()["kl"]
    print_table(rows)


def quantize(name: str, args: argparse.Namespace, output: Path) -> dict[str, float]:
    if name in PEER_BITS:
        job = run([*shlex.split(args.peer), args.model, output, PEER_BITS[name]])
        row = {"seconds": job.seconds, "peak MB": job.peak_bytes / 1e6, "MB": weight_bytes(output) / 1e6}
    else:
        options = [*STANDARD_JOB.split(), "--calibration", args.calibration, *SETTINGS[name].split()]
        if name == "target-size":
            uniform = run([*QUANTUI, "plan", args.model, *STANDARD_JOB.split(), "--json"]).json()["output_bytes"]
            options.append(f"{uniform / 1000}kB")
        row = planned_job(args.model, output, options)
    print(name, row, file=sys.stderr, flush=True)
    return row


def chat_text(model: str, folder: Path) -> Path:
    """Conversations in the model's own template. This job calibrates on other text, so it has not seen them."""
    from transformers import AutoTokenizer

    chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
    path = folder / "chat.txt"
    path.write_text("".join(AutoTokenizer.from_pretrained(model).apply_chat_template(chats, tokenize=False)), "utf-8")
    return path


if __name__ == "__main__":
    main()
