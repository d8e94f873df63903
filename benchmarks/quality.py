"""Quality, time and memory of each method on the standard job, beside a peer in the same run.

    python benchmarks/quality.py --calibration wikitext2-valid.txt --text wikitext2-raw-test.txt \
        --judge judge.py --peer "peer-env/bin/python peer_gptq.py" [SETTING ...]

The judge is a scorer that shares no code with QuantUI: `JUDGE FOLDER... --source MODEL --text FILE --windows N`
prints a JSON line for each folder. The peer does the same job with another tool: `PEER MODEL FOLDER BITS`.
Run it on an idle machine. It fails if the settings that it ran miss a target.
"""

import argparse
import inspect
import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path

from measure import QUANTUI, Rows, Target, judge_targets, plan_targets, planned_job, print_table, run, weight_bytes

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
    "keep-basis": "--effort fast --keep-basis",
    "3-bit": "--bits 3",
    "target-size": "--target-size",
}
PEER_BITS = {"peer": 4, "peer-3-bit": 3}
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On the standard job: the highest KL, and the most time over the peer's.
TARGETS = {"fast": (0.115, 0.45), "balanced": (0.088, 0.8), "best": (0.070, 6), "awq": (0.20, 0.8)}
EFFORT_LADDERS = (("fast", "balanced", "best"), ("awq-fast", "awq", "awq-best"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=["peer", *list(SETTINGS)[:5]], help=str([*PEER_BITS, *SETTINGS]))
    parser.add_argument("--model", default=SMALL)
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
    print_table(rows)
    judge_targets(targets(rows, args.model))


def targets(rows: Rows, model: str) -> Iterator[Target]:
    def over(name: str, other: str, column: str, most: float) -> Iterator[Target]:
        if column in rows.get(name, ()) and column in rows.get(other, ()):
            yield Target(f"{name}: {column} over {other}'s", rows[name][column] / rows[other][column], most=most)

    yield from plan_targets(rows)
    for ladder in EFFORT_LADDERS:
        for (lower, higher), column in product(pairwise(ladder), ("KL", "KL code", "KL chat")):
            yield from over(higher, lower, column, 1)
    yield from over("3-bit", "peer-3-bit", "KL", 0.5)
    yield from over("target-size", "balanced", "KL", 1)
    if {"target-size", "balanced"} <= rows.keys():
        yield Target("target-size: MB over uniform's", rows["target-size"]["MB"] / rows["balanced"]["MB"], 0.98, 1.001)
    if model != SMALL:
        yield from over("balanced", "peer", "KL", 0.5)
        return
    for name in TARGETS.keys() & rows.keys():
        yield Target(f"{name}: KL", rows[name]["KL"], most=TARGETS[name][0])
        yield from over(name, "peer", "seconds", TARGETS[name][1])
    for name in EFFORT_LADDERS[0]:
        yield from over(name, "peer", "KL code", 0.33)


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
