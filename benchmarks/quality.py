"""Quality, time and memory of each method on the standard job, beside peers in the same run.

    python benchmarks/quality.py --calibration wikitext2-valid.txt --text wikitext2-raw-test.txt --judge judge.py \
        --peer "peer-env/bin/python peer_gptq.py" --auto-round "peer-env/bin/python peer_auto_round.py" [SETTING ...]

The judge is a scorer that shares no code with QuantUI: `JUDGE FOLDER... --source MODEL --text FILE --windows N`
prints a JSON line for each folder. A peer does the same job with another tool: `PEER MODEL FOLDER BITS`. `--peer` is
llm-compressor's GPTQ, and `--auto-round` is auto-round at its default 200 iterations, which takes over an hour.
With `--keep`, a setting that finished there is only scored again, and is marked; remove its folder to run it anew.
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

from measure import (
    QUANTUI,
    Rows,
    Target,
    judge_targets,
    kept,
    plan_targets,
    planned_job,
    print_table,
    run,
    weight_bytes,
)

from quantui.backends.library import fastest_native

CHATS = Path(__file__).resolve().parents[1] / "assets" / "calibration" / "chat.jsonl"
STANDARD_JOB = "--group-size 64 --samples 32 --length 512 --no-report"
SETTINGS = {
    "rtn": "--method rtn",
    "awq": "--method awq",
    "fast": "--effort fast",
    "balanced": "--effort balanced",
    "best": "--effort best",
    "best-3-bit": "--effort best --bits 3",
    "awq-fast": "--method awq --effort fast",
    "awq-best": "--method awq --effort best",
    "keep-basis": "--effort fast --keep-basis",
    "3-bit": "--bits 3",
    "target-size": "--target-size",
}
# The option that gives each peer's command, and its bits.
PEERS = {
    "peer": ("peer", 4),
    "peer-3-bit": ("peer", 3),
    "auto-round": ("auto-round", 4),
    "auto-round-3-bit": ("auto-round", 3),
}
USUAL = ["peer", "auto-round", "rtn", "awq", "fast", "balanced", "best", "best-3-bit"]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On the standard job: the highest KL, and the most time over a peer's.
MOST_KL = {"fast": 0.115, "balanced": 0.065, "best": 0.05, "best-3-bit": 0.17, "awq": 0.20}
MOST_KL_CODE = {name: 1.8 * MOST_KL[name] for name in ("best", "best-3-bit")}
MOST_TIME = {
    "fast": ("peer", 0.45),
    "balanced": ("peer", 0.5),
    "awq": ("peer", 0.8),
    "best": ("auto-round", 1),
    "best-3-bit": ("auto-round", 1),
}
EARLIER = " (earlier run)"
EFFORT_LADDERS = (("fast", "balanced", "best"), ("awq-fast", "awq", "awq-best"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=USUAL, help=str([*PEERS, *SETTINGS]))
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--judge", type=Path, required=True)
    parser.add_argument("--peer")
    parser.add_argument("--auto-round", dest="auto-round")
    parser.add_argument("--keep", type=Path, help="a folder for the results, and for their times to reuse")
    parser.add_argument("--prose-only", action="store_true", help="skip the scores on code and on chat turns")
    args = parser.parse_args()
    for name in args.settings:
        if name not in PEERS | SETTINGS:
            parser.error(f"there is no setting {name}: choose from {', '.join(PEERS | SETTINGS)}")
        if name in PEERS and not vars(args)[PEERS[name][0]]:
            parser.error(f"the setting {name} needs --{PEERS[name][0]}; give that, or list the settings to run")

    fastest_native()  # Builds the kernels, which is no part of a job's time.
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        rows, labels = {}, {}
        for name in args.settings:
            rows[name], is_old = row_of(name, args, folder / name)
            labels[name] = name + EARLIER * is_old
            print(labels[name], rows[name], file=sys.stderr, flush=True)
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
    print_table({labels[name]: row for name, row in rows.items()})
    judge_targets(targets(rows, labels, args.model))


def targets(rows: Rows, labels: dict[str, str], model: str) -> Iterator[Target]:
    def over(name: str, other: str, column: str, most: float) -> Iterator[Target]:
        if column in rows.get(name, ()) and column in rows.get(other, ()):
            ratio = rows[name][column] / rows[other][column]
            yield Target(f"{labels[name]}: {column} over that of {labels[other]}", ratio, most=most)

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
    for name in rows:
        for column, most in (("KL", MOST_KL), ("KL code", MOST_KL_CODE)):
            if name in most and column in rows[name]:
                yield Target(f"{labels[name]}: {column}", rows[name][column], most=most[name])
        if name in MOST_TIME:
            peer, most_time = MOST_TIME[name]
            yield from over(name, peer, "seconds", most_time)
    for name in EFFORT_LADDERS[0]:
        yield from over(name, "peer", "KL code", 0.33)


def row_of(name: str, args: argparse.Namespace, output: Path) -> tuple[dict[str, float], bool]:
    """What the job took, and whether an earlier run measured that."""
    file = output.with_name(f"{name}.json")
    if not output.exists():
        file.unlink(missing_ok=True)
    job = vars(args)[PEERS[name][0]] if name in PEERS else f"{STANDARD_JOB} {SETTINGS[name]} {args.calibration.name}"
    return kept(file, [args.model, job], lambda: quantize(name, args, output))


def quantize(name: str, args: argparse.Namespace, output: Path) -> dict[str, float]:
    if output.exists():  # A job that resumed would seem quick.
        sys.exit(f"{output} is left from a run that did not finish, or that had other options. Remove it.")
    if name in PEERS:
        option, bits = PEERS[name]
        job = run([*shlex.split(vars(args)[option]), args.model, output, bits])
        return {"seconds": job.seconds, "peak MB": job.peak_bytes / 1e6, "MB": weight_bytes(output) / 1e6}
    options = [*STANDARD_JOB.split(), "--calibration", args.calibration, *SETTINGS[name].split()]
    if name == "target-size":
        uniform = run([*QUANTUI, "plan", args.model, *STANDARD_JOB.split(), "--json"]).json()["output_bytes"]
        options.append(f"{uniform / 1000}kB")
    return planned_job(args.model, output, options)


def chat_text(model: str, folder: Path) -> Path:
    """Conversations in the model's own template. This job calibrates on other text, so it has not seen them."""
    from transformers import AutoTokenizer

    chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
    path = folder / "chat.txt"
    path.write_text("".join(AutoTokenizer.from_pretrained(model).apply_chat_template(chats, tokenize=False)), "utf-8")
    return path


if __name__ == "__main__":
    main()
