"""The engine's speed on one model, beside llama.cpp and ik_llama.cpp or beside itself under another family's name.

    python benchmarks/engine.py MODEL --gguf Q4_0.gguf IQ4_XS.gguf --llama-cpp LLAMA_BENCH
    python benchmarks/engine.py Q4_K_M.gguf --llama-cpp LLAMA_BENCH
    python benchmarks/engine.py LLAMA --gguf Q4_0.gguf --llama-cpp LLAMA_BENCH --ik-llama-cpp LLAMA_BENCH --in-depth
    python benchmarks/engine.py LLAMA --as-granite

MODEL is a 4-bit result, and the GGUF files are the same model as `llama-quantize` makes it. LLAMA is such a result
with Llama's architecture. Build the peers for this CPU. Each is given its fastest file and its better attention
setting in each test. Run it on an idle Linux machine. It fails if a target is missed.
"""

import argparse
import gc
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from measure import Rows, Target, empty_weight_cache, judge_targets, print_table, run
from rates import LLAMA_CPP, NEW, OURS, PROMPT, Engine, Peer, add_timing_options, compare, ratio_targets
from transformers import AutoConfig

from quantui.backends.build import find_compiler
from quantui.backends.decoder import Step
from quantui.backends.footprint import head_scheme
from quantui.backends.registry import choose_backend
from quantui.engine.bench import Timer
from quantui.formats.reader import Checkpoint
from quantui.models.registry import model_spec

DEPTH, NEW_AT_DEPTH, BATCH = 4096, 32, 8
IK_LLAMA_CPP = "ik_llama.cpp"
# The least ratios, for the prompt and for decoding.
LEAST, LEAST_ON_THE_SAME_FILE, LEAST_OVER_IK, LEAST_RENAMED = (2.5, 1.5), (1.8, 1.2), (1.4, 1.2), (0.9, 0.9)
Outcome = tuple[Rows, list[Target]]


def peers_of(args: argparse.Namespace) -> dict[str, Peer]:
    ik = {IK_LLAMA_CPP: Peer(args.ik_llama_cpp, ("-rtr", 1))} if args.ik_llama_cpp else {}
    return {LLAMA_CPP: Peer(args.llama_cpp)} | ik


def beside_peers(args: argparse.Namespace) -> Outcome:
    rows = compare(Engine(args.model, args.threads), peers_of(args), args.gguf, args.threads, args.repeats)
    return rows, list(ratio_targets(rows, LLAMA_CPP, LEAST_ON_THE_SAME_FILE if args.model in args.gguf else LEAST))


def beside_itself(args: argparse.Namespace) -> Outcome:
    with tempfile.TemporaryDirectory() as granite:
        link_as_granite(args.model, Path(granite))
        engines = {OURS: Engine(Path(granite), args.threads), "Llama": Engine(args.model, args.threads)}
        for _ in range(args.repeats + 1):
            for engine in engines.values():
                engine.sample()
        logits = [engine.decoder.forward([Step(1, 0, range(NEW), 1)]) for engine in engines.values()]
    rows = {name: engine.rates() for name, engine in engines.items()}
    same = Target("the logits' relative difference", np.std(logits[0] - logits[1]) / np.std(logits[1]), most=0.05)
    return {"Granite": rows[OURS], "Llama": rows["Llama"]}, [
        *ratio_targets(rows, "Llama", LEAST_RENAMED, "Granite"),
        same,
    ]


def link_as_granite(llama: Path, folder: Path) -> None:
    """With multipliers that change nothing."""
    for file in llama.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file.resolve())
    source = Checkpoint.open(llama).source
    own = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    multipliers = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
    multipliers["attention_multiplier"] = model_spec(source).head_dim ** -0.5
    (folder / "config.json").write_text(json.dumps(source.config | own | multipliers))


def in_depth(args: argparse.Namespace) -> Outcome:
    AutoConfig.from_pretrained(args.model)  # The last of the imports.
    gc.collect()
    process = psutil.Process()
    before = process.memory_info().rss
    engine = Engine(args.model, args.threads, DEPTH + NEW)
    rows = compare(engine, peers_of(args), args.gguf, args.threads, args.repeats)
    ours, deep = rows[OURS], Timer(engine.decoder, engine.spec.vocab, DEPTH)
    ours["resident MB"] = (process.memory_info().rss - before) / 1e6
    ours["batch"] = engine.timer.decode_rate(NEW, BATCH)
    ours["deep"] = median(deep.decode_rate(NEW_AT_DEPTH) for _ in range(args.repeats))
    peer, at_depth = Peer(args.llama_cpp), ("-r", args.repeats, "-fa", "0,1", "-p", 0, "-n", NEW_AT_DEPTH, "-d", DEPTH)
    rows[LLAMA_CPP]["deep"] = max(rate for file in args.gguf for *_, rate in peer.rates(file, args.threads, *at_depth))
    operations, packed, cached = work_per_token(Checkpoint.open(args.model))
    ours["GB/s"] = ours["decode"] * (packed + NEW / 2 * cached) / 1e9
    ours["GOP/s"] = ours["prompt"] * operations / 1e9
    rows["measured limit"] = limits(args.threads)
    return rows, list(in_depth_targets(rows, packed + PROMPT * cached))


def in_depth_targets(rows: Rows, needed_bytes: float) -> Iterator[Target]:
    ours, llama = rows[OURS], rows[LLAMA_CPP]
    yield Target("prompt over llama.cpp's", ours["prompt"] / llama["prompt"], least=2.2)
    if ours["decode"] >= 1.5 * llama["decode"]:
        yield Target("decoding over llama.cpp's", ours["decode"] / llama["decode"], least=1.5)
    else:
        yield Target("decoding's share of the bandwidth", ours["GB/s"] / rows["measured limit"]["GB/s"], least=0.85)
    yield Target(f"decoding at a depth of {DEPTH} over llama.cpp's", ours["deep"] / llama["deep"], least=1.3)
    if ours["batch"] >= 5 * ours["decode"]:
        yield Target(f"{BATCH} sequences over one", ours["batch"] / ours["decode"], least=5)
    else:
        yield Target(f"{BATCH} sequences over the prompt rate", ours["batch"] / ours["prompt"], least=0.7)
    yield Target("memory over weights and cache", ours["resident MB"] * 1e6 / needed_bytes, most=1.15)


def limits(threads: int) -> dict[str, float]:
    """Of reading memory, and of int8 operations."""
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "limits"), Path(__file__).with_name("limits.cpp")
        run([*find_compiler(), "-std=c++17", "-O2", "-march=native", "-pthread", source, "-o", program])
        bandwidth, operations = map(float, run([program, threads]).stdout.split())
    return {"GB/s": bandwidth / 1e9, "GOP/s": operations / 1e9}


def work_per_token(checkpoint: Checkpoint) -> tuple[int, float, int]:
    """Operations in the blocks' linears, bytes of packed weights, and bytes of 16-bit keys and values."""
    shape, head = model_spec(checkpoint.source), head_scheme(4)
    operations, packed = 0, shape.vocab * shape.hidden * (head.bits / 8 + 2 / head.group_size)
    for name, (rows, columns) in shape.linear_shapes().items():
        weight = checkpoint.linear(name)
        operations += 2 * rows * columns
        packed += weight.packed.nbytes + weight.scales.numel() * (2 if weight.zeros is None else 3)
    return operations, packed, 4 * shape.blocks * shape.kv_heads * shape.head_dim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="+", help="the peers' files (default: the model, if it is one)")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--ik-llama-cpp", type=Path)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--in-depth", action="store_true", help="also a long context, a batch, bandwidth and memory")
    kind.add_argument("--as-granite", action="store_true", help="the same weights as a Granite, with no peer")
    add_timing_options(parser)
    args = parser.parse_args()
    args.gguf = args.gguf or [args.model] * (args.model.suffix == ".gguf")
    if not (args.as_granite or (args.gguf and args.llama_cpp)):
        parser.error("Give --llama-cpp, and --gguf unless the model is a GGUF file.")
    if args.in_depth or args.as_granite:
        source = Checkpoint.open(args.model).source
        if source.gguf or source.config["model_type"] != "llama":
            parser.error("--in-depth and --as-granite take a folder of 4-bit integers with Llama's architecture.")

    with empty_weight_cache():
        rows, targets = (in_depth if args.in_depth else beside_itself if args.as_granite else beside_peers)(args)
    if IK_LLAMA_CPP in rows:
        targets += ratio_targets(rows, IK_LLAMA_CPP, LEAST_OVER_IK)
    print(f"{choose_backend('auto')} on {args.threads} threads. Rates are in tokens a second.")
    print_table(rows)
    judge_targets(targets)


if __name__ == "__main__":
    main()
