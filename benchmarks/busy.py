"""How much slower chat and quantizing are beside one busy process.

python benchmarks/busy.py [chat] [rtn] [gptq] [--model MODEL] [--mixture MODEL]

Everything is held to two cores and gets two threads, so the busy process, a Python loop of the same priority, must
take its time from them. A fair share is 1.5 to 2 times slower. Runs alone and beside it alternate. Linux only.

A job's time is its own figure, which leaves out starting Python and importing torch: one thread does that, and no
other process slows it.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from measure import QUANTUI, Target, judge_targets, print_table, run, use_scratch_home

from quantui.sources.source import fetch, inspect_source

THREADS, MOST_SLOWDOWN, GPTQ_BLOCKS = 2, 2.5, 4
WORKS = ("chat", "rtn", "gptq")
PLAINLY = ("--method", "rtn")
PROMPT = "The river rose in the night, and by morning the lower fields were gone. " * 30 + "Tell the whole long story."
Seconds = dict[str, float]


@contextmanager
def busy_process() -> Iterator[None]:
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(1_000_000))"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            yield
        finally:
            process.kill()


def job(name: str, model: object, output: Path, *options: object) -> Seconds:
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    command = [*QUANTUI, "quantize", model, "-o", output, "--threads", THREADS, "--device", "cpu", "--no-report"]
    return {name: run([*command, *options, "--json"]).json()["seconds"]}


def chat(model: Path) -> Seconds:
    options = ("--threads", THREADS, "--max-tokens", 200, "--temperature", 0.8, "--seed", 0, "--no-speculation")
    reply = run([*QUANTUI, "chat", model, "--prompt", PROMPT, *options, "--json"]).json()
    return {"chat, first token": reply["time_to_first_token"], "chat, 100 tokens": 100 / reply["tokens_per_second"]}


def first_blocks(model: str, folder: Path) -> Path:
    from safetensors.torch import load_file, save_file

    fetch(source := inspect_source(model))
    shutil.copytree(source.folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    (folder / "config.json").write_text(json.dumps({**source.config, "num_hidden_layers": GPTQ_BLOCKS}))
    kept = {
        name: tensor
        for shard in source.weight_files()
        for name, tensor in load_file(shard).items()
        if all(int(block) < GPTQ_BLOCKS for block in re.findall(r"layers\.(\d+)", name))
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def measures(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[Callable[[], Seconds], int]]:
    """Each with its number of turns. Downloads, the kernels' build and the first load are over by then."""
    result = scratch / "result"
    job("", options.model, result, *PLAINLY)
    if "chat" in options.works:
        chat(result)
        yield partial(chat, result), 3
    if "rtn" in options.works:
        rounding = partial(job, "plain rounding", options.mixture, result, *PLAINLY)
        rounding()
        yield rounding, 1
    if "gptq" in options.works:
        short = first_blocks(options.model, scratch / "short")
        yield partial(job, f"GPTQ, {GPTQ_BLOCKS} blocks", short, result, "--samples", 8), 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=WORKS, help=f"any of {', '.join(WORKS)} (default: all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for chat and GPTQ")
    parser.add_argument("--mixture", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for plain rounding")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"there is no work named {min(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    times = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        use_scratch_home(Path(scratch))
        for measure, turns in measures(options, Path(scratch)):
            for column, company in [("alone, s", nullcontext), ("beside it, s", busy_process)] * turns:
                with company():
                    for name, seconds in measure().items():
                        times[name][column].append(seconds)
    rows = {name: {column: statistics.median(each) for column, each in row.items()} for name, row in times.items()}
    print_table(rows)
    judge_targets(
        Target(f"{name}: times slower", row["beside it, s"] / row["alone, s"], most=MOST_SLOWDOWN)
        for name, row in rows.items()
    )


if __name__ == "__main__":
    main()
