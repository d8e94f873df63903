"""Times our decoder, which does not speculate, and llama-bench in turns, so that a drift in speed evens out."""

import argparse
import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measure import Rows, Target, run

from quantui.backends.opening import open_decoder
from quantui.engine.bench import Timer
from quantui.formats.reader import Checkpoint
from quantui.models.registry import model_spec

PROMPT, NEW = 512, 128
OURS, LLAMA_CPP = "QuantUI", "llama.cpp"
_TESTS = {"prompt": ("-p", PROMPT), "decode": ("-n", NEW)}


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2, help="of llama-bench's best file and setting for each test")


class Engine:
    """A model as a second load gives it, warmed up."""

    def __init__(self, model: Path, threads: int, context: int = PROMPT) -> None:
        open_decoder(Checkpoint.open(model), "auto", context, threads)
        gc.collect()
        os.sync()  # Or the system would write the packed weights to disk during the tests.
        checkpoint = Checkpoint.open(model)
        self.spec, self.decoder = model_spec(checkpoint.source), open_decoder(checkpoint, "auto", context, threads)[1]
        if self.decoder.general_path:
            print(f"{model} runs on the general path. {self.decoder.general_path}")
        self.timer, self._samples = Timer(self.decoder, self.spec.vocab, 0), defaultdict[str, list[float]](list)
        self.timer.prompt_rate(PROMPT)

    def sample(self) -> None:
        rates = {"prompt": self.timer.prompt_rate(PROMPT), "decode": self.timer.decode_rate(NEW)}
        print(OURS, rates, file=sys.stderr, flush=True)
        for test, rate in rates.items():
            self._samples[test].append(rate)

    def rates(self) -> dict[str, float]:
        return {test: median(rates) for test, rates in self._samples.items()}


class Peer(NamedTuple):
    llama_bench: Path
    options: tuple[object, ...] = ()

    def rates(self, file: Path, threads: int, *options: object) -> Iterator[tuple[str, int, float]]:
        """Each test's name, its attention setting and its rate."""
        command = [self.llama_bench, "-m", file, "-t", threads, "-r", 1, "-o", "json", *self.options, *options]
        for row in run(command).json():
            test = "prompt" if row["n_prompt"] else "decode"
            print(self.llama_bench, file.name, test, f"-fa {row['flash_attn']}", row["avg_ts"], file=sys.stderr)
            yield test, int(row["flash_attn"]), row["avg_ts"]


def compare(engine: Engine, peers: Mapping[str, Peer], files: Sequence[Path], threads: int, repeats: int) -> Rows:
    """Median rates. A peer runs every file with and without flash attention, and then repeats its best at each test."""
    samples = {name: {test: defaultdict[tuple[Path, int], list[float]](list) for test in _TESTS} for name in peers}

    def turn(name: str, file: Path, *options: object) -> None:
        for test, attention, rate in peers[name].rates(file, threads, *options):
            samples[name][test][file, attention].append(rate)
        engine.sample()

    engine.sample()
    rows: Rows = {name: {} for name in peers}
    for name in peers:
        for file in files:
            turn(name, file, "-fa", "0,1", "-p", PROMPT, "-n", NEW)
        for test, tried in samples[name].items():
            file, attention = best = max(tried, key=tried.__getitem__)
            skipped = "-n" if test == "prompt" else "-p"
            for _ in range(repeats - 1):
                turn(name, file, "-fa", attention, *_TESTS[test], skipped, 0)
            rows[name][test] = median(tried[best])
    return {OURS: engine.rates()} | rows


def ratio_targets(rows: Rows, other: str, least: Sequence[float], subject: str = OURS) -> Iterator[Target]:
    """`least` is for the prompt, and then for decoding."""
    for test, bound in zip(_TESTS, least, strict=True):
        yield Target(f"{subject}: {test} over {other}'s", rows[OURS][test] / rows[other][test], least=bound)
