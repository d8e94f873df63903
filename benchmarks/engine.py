"""The engine's speed beside llama.cpp and ik_llama.cpp, and its accuracy, load time and memory.

    python benchmarks/engine.py FOLDER --gguf Q4_0.gguf --llama-cpp LLAMA_BENCH --ik-llama-cpp LLAMA_BENCH

FOLDER is a 4-bit result, and the GGUF file is the same model as `llama-quantize` makes it. Build the peers for this
CPU; ik_llama.cpp may be left out. Each is given its better attention setting in each test. Run it on an idle Linux
machine. It fails if a target is missed.
"""

import argparse
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import psutil
from measure import QUANTUI, Rows, Target, judge_targets, print_table, run
from transformers import AutoConfig

from quantui.backends.build import find_compiler
from quantui.backends.decoder import Decoder
from quantui.backends.footprint import head_scheme
from quantui.backends.opening import open_decoder
from quantui.backends.registry import choose_backend
from quantui.engine.bench import Timer
from quantui.formats.reader import Checkpoint
from quantui.models.families.llama import describe

PROMPT, NEW, DEPTH, NEW_AT_DEPTH, BATCH = 512, 128, 4096, 32, 8


def limits(threads: int) -> tuple[float, float]:
    """Bytes read and int8 operations, each a second."""
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "limits"), Path(__file__).with_name("limits.cpp")
        run([*find_compiler(), "-std=c++17", "-O2", "-march=native", "-pthread", source, "-o", program])
        bandwidth, operations = map(float, run([program, threads]).stdout.split())
    return bandwidth, operations


def work_per_token(checkpoint: Checkpoint) -> tuple[int, float, int]:
    """Operations in the blocks' linears, bytes of packed weights, and bytes of 16-bit keys and values."""
    shape, head = describe(checkpoint.config), head_scheme(4)
    operations, packed = 0, shape.vocab * shape.hidden * (head.bits / 8 + 2 / head.group_size)
    for name, (rows, columns) in shape.linear_shapes().items():
        weight = checkpoint.linear(name)
        operations += 2 * rows * columns
        packed += weight.packed.nbytes + weight.scales.numel() * (2 if weight.zeros is None else 3)
    return operations, packed, 4 * shape.blocks * shape.kv_heads * shape.head_dim


def peer_rates(program: Path, args: argparse.Namespace, *options: object) -> dict[str, float]:
    rates: dict[str, float] = {}
    command = [program, "-m", args.gguf, "-t", args.threads, "-r", args.repeats, "-fa", "0,1", "-o", "json"]
    for row in run([*command, *options]).json():
        test = "deep" if row.get("n_depth") else "prompt" if row["n_prompt"] else "decode"
        rates[test] = max(rates.get(test, 0), median(row["samples_ts"]))
    print(program, rates, file=sys.stderr, flush=True)
    return rates


def timed_load(args: argparse.Namespace) -> tuple[Decoder, float]:
    started = perf_counter()
    return open_decoder(Checkpoint.open(args.folder), "auto", DEPTH + NEW, args.threads)[1], perf_counter() - started


def measure(args: argparse.Namespace) -> Rows:
    """Our own tests run before, between and after the peers', so that a drift in the machine's speed evens out."""
    AutoConfig.from_pretrained(args.folder)  # The last of the imports.
    gc.collect()
    process = psutil.Process()
    before = process.memory_info().rss
    ours = {"first load s": timed_load(args)[1]}
    gc.collect()
    os.sync()  # Or the system would write the packed weights to disk during the tests.
    decoder, ours["later load s"] = timed_load(args)
    vocab = describe(Checkpoint.open(args.folder).config).vocab
    timer = Timer(decoder, vocab, 0)
    samples: dict[str, list[float]] = {"prompt": [], "decode": []}

    def sample() -> None:
        for _ in range(args.repeats):
            samples["prompt"].append(timer.prompt_rate(PROMPT))
            samples["decode"].append(timer.decode_rate(NEW))
        print(samples, file=sys.stderr, flush=True)

    sample()
    ours["resident MB"] = (process.memory_info().rss - before) / 1e6
    rows = {"QuantUI": ours, "llama.cpp": peer_rates(args.llama_cpp, args, "-p", PROMPT, "-n", NEW)}
    if args.ik_llama_cpp:
        rows["ik_llama.cpp"] = peer_rates(args.ik_llama_cpp, args, "-p", PROMPT, "-n", NEW, "-rtr", 1)
    sample()
    ours |= {test: median(rates) for test, rates in samples.items()} | {"batch": timer.decode_rate(NEW, BATCH)}
    if args.no_depth:
        return rows
    deep = Timer(decoder, vocab, DEPTH)
    ours["deep"] = median(deep.decode_rate(NEW_AT_DEPTH) for _ in range(args.repeats))
    rows["llama.cpp"] |= peer_rates(args.llama_cpp, args, "-p", 0, "-n", NEW_AT_DEPTH, "-d", DEPTH)
    return rows


def targets(rows: Rows, bandwidth: float, packed: float, cached: int) -> Iterator[Target]:
    ours, llama = rows["QuantUI"], rows["llama.cpp"]
    yield Target("prompt over llama.cpp's", ours["prompt"] / llama["prompt"], least=2.2)
    if ours["decode"] >= 1.5 * llama["decode"]:
        yield Target("decoding over llama.cpp's", ours["decode"] / llama["decode"], least=1.5)
    else:
        yield Target("decoding's share of the bandwidth", ours["GB/s"] * 1e9 / bandwidth, least=0.85)
    if ik := rows.get("ik_llama.cpp"):
        yield Target("prompt over ik_llama.cpp's", ours["prompt"] / ik["prompt"], least=1.4)
        yield Target("decoding over ik_llama.cpp's", ours["decode"] / ik["decode"], least=1.2)
    if "deep" in ours:
        yield Target(f"decoding at a depth of {DEPTH} over llama.cpp's", ours["deep"] / llama["deep"], least=1.3)
    if ours["batch"] >= 5 * ours["decode"]:
        yield Target(f"{BATCH} sequences over one", ours["batch"] / ours["decode"], least=5)
    else:
        yield Target(f"{BATCH} sequences over the prompt rate", ours["batch"] / ours["prompt"], least=0.7)
    for load in ("first", "later"):
        yield Target(f"{load} load in seconds", ours[f"{load} load s"], most=2)
    yield Target("memory over weights and cache", ours["resident MB"] * 1e6 / (packed + PROMPT * cached), most=1.15)
    if "KL" in ours:
        yield Target("KL added", ours["KL"], most=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in ("--gguf", "--llama-cpp"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--ik-llama-cpp", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--windows", type=int, default=4, help="windows of 512 tokens for the KL; 0 skips it")
    parser.add_argument("--no-depth", action="store_true", help="skip the test at depth, which takes longest")
    args = parser.parse_args()

    for shard in args.folder.glob("*.safetensors"):
        run(["cksum", shard])  # Brings it into the page cache.
    with tempfile.TemporaryDirectory(dir=args.folder.parent) as home:  # So that no packed weights are found.
        choose_backend("auto")  # Builds the kernels in their usual place.
        with patch.dict(os.environ, QUANTUI_HOME=home):
            rows = measure(args)
    ours, (bandwidth, most_operations) = rows["QuantUI"], limits(args.threads)
    operations, packed, cached = work_per_token(Checkpoint.open(args.folder))
    ours["GB/s"] = ours["decode"] * (packed + NEW / 2 * cached) / 1e9
    ours["GOP/s"] = ours["prompt"] * operations / 1e9
    if args.windows:
        options = ["--source", args.folder, "--backend", "auto", "--windows", args.windows, "--json"]
        ours["KL"] = run([*QUANTUI, "eval", args.folder, *options]).json()["kl"]
    print(f"{choose_backend('auto')} on {args.threads} threads. Rates are in tokens a second.")
    print_table(rows | {"measured limit": {"GB/s": bandwidth / 1e9, "GOP/s": most_operations / 1e9}})
    judge_targets(targets(rows, bandwidth, packed, cached))


if __name__ == "__main__":
    main()
