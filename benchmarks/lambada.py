"""lm-eval's task `lambada_openai` on a model and on its results, through lm-eval's own transformers runner.

    python benchmarks/lambada.py RESULT... --data lambada_test.jsonl --python lm-eval-env/bin/python

The model must give the last word of each passage. `--data` is OpenAI's version of LAMBADA's test set (Paperno and
others, 2016), a `text` on each line, as the Hub dataset EleutherAI/lambada_openai has it. Only the task's data source
is changed. Every model gets the same passages, and runs in float32. Each result is also compared
with the original passage by passage, which has far less error than the difference of two scores.

With `--server`, lm-eval's `local-completions` also scores the original through `quantui serve`, which tokenizes for it
too. That must give the same score.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

from measure import Target, judge_targets, kept, print_table, run
from serving import serving

Passages = list[dict[str, float]]
"""For each, `acc` is whether its last word is the model's first choice, and `log p` that word's log-probability."""

TASK = """\
include: {standard}
task: lambada_file
tag: []
dataset_path: json
dataset_name: null
dataset_kwargs: {{data_files: {{test: {data}}}}}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path, help="finished folders that transformers loads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--python", required=True, help="one that has lm-eval[api] and compressed-tensors")
    parser.add_argument("--passages", type=int, default=500, help="how many, from the start of the 5,153")
    parser.add_argument("--keep", type=Path, help="a folder for the original's answers to reuse")
    parser.add_argument("--server", action="store_true", help="also score the original through `quantui serve`")
    args = parser.parse_args()
    if missing := [path for path in (args.data, *args.results) if not path.exists()]:
        parser.error(f"there is no {missing[0]}")
    if args.passages < 2:
        parser.error("--passages must be 2 or more")

    with tempfile.TemporaryDirectory() as scratch:
        key = [args.model, str(args.data.resolve()), args.passages]
        original, _ = kept(
            (args.keep or Path(scratch)) / "original.json", key, lambda: in_transformers(args.model, args)
        )
    rows = {"original": scores(original)}
    for result in args.results:
        passages = in_transformers(str(result.resolve()), args)
        rows[str(result)] = scores(passages) | changes(passages, original)
    if not args.server:
        return print_table(rows)
    served = through_our_server(args.model, args)
    rows["original, served"] = scores(served) | changes(served, original)
    print_table(rows)
    pairs = list(zip(served, original, strict=True))
    print(f"Passages marked otherwise when served: {sum(ours['acc'] != theirs['acc'] for ours, theirs in pairs)}")
    print(f"Largest change of a log p: {max(abs(ours['log p'] - theirs['log p']) for ours, theirs in pairs):.2g}")
    ratios = {name: rows["original, served"][name] / rows["original"][name] for name in ("accuracy", "perplexity")}
    return judge_targets(Target(f"served {name} / transformers'", each, 0.995, 1.005) for name, each in ratios.items())


def in_transformers(model: str, args: argparse.Namespace) -> Passages:
    settings = f"pretrained={model},tokenizer={args.model},dtype=float32"  # A peer's result may have no tokenizer.
    return answers(["--model", "hf", "--model_args", settings, "--device", "cpu"], args)


def through_our_server(model: str, args: argparse.Namespace) -> Passages:
    with serving(model) as (url, _):
        settings = f"base_url={url}/completions,model={model},tokenizer_backend=remote"
        return answers(["--model", "local-completions", "--model_args", settings], args)


def answers(runner: list[str], args: argparse.Namespace) -> Passages:
    package = run([args.python, "-c", "import importlib.util as u; print(u.find_spec('lm_eval').origin)"]).stdout
    standard = Path(package.strip()).parent / "tasks" / "lambada" / "lambada_openai.yaml"
    with tempfile.TemporaryDirectory() as scratch:
        task = TASK.format(standard=json.dumps(str(standard)), data=json.dumps(str(args.data.resolve())))
        Path(scratch, "task.yaml").write_text(task)
        tasks = ["--include_path", scratch, "--tasks", "lambada_file", "--limit", args.passages, "--batch_size", 4]
        run([args.python, "-m", "lm_eval", *runner, *tasks, "--log_samples", "--output_path", scratch])
        [log] = Path(scratch).rglob("samples_*.jsonl")
        samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    return [{"acc": sample["acc"], "log p": sample["perplexity"]} for sample in samples]


def scores(passages: Passages) -> dict[str, float]:
    return {
        "passages": len(passages),
        "accuracy": statistics.fmean(each["acc"] for each in passages),
        "perplexity": math.exp(-statistics.fmean(each["log p"] for each in passages)),
    }


def changes(passages: Passages, original: Passages) -> dict[str, float]:
    row = {}
    for name, column in (("acc", "accuracy"), ("log p", "log p")):
        differences = [after[name] - before[name] for after, before in zip(passages, original, strict=True)]
        row[f"change of {column}"] = statistics.fmean(differences)
        row[f"standard error, {column}"] = statistics.stdev(differences) / math.sqrt(len(differences))
    return row


if __name__ == "__main__":
    main()
