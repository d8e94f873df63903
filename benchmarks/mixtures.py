"""A mixture of experts with over 3,000 quantized linears: how long it loads, and whether it answers in less memory.

python benchmarks/mixtures.py [qwen3_moe | deepseek_v3] [--memory 1.5GB] [--hidden 2048]
python benchmarks/mixtures.py --llama-quantize PROGRAM --gguf F16.gguf [--model MODEL] [--format gguf]

The checkpoint is random, and laid out as auto-round writes one: int4 GPTQ tensors in 71 shards. It and its packed
copy take 5.5 GB of the temporary folder's disk. Linux only.

A thread stands in for a cgroup's limit, which needs privileges. The loader is told that `--memory` is all there is,
and whenever the process nears that, every page of the model's files is dropped from it and from the system's cache.

The second form instead times plain rounding of a real mixture to 4 bits beside llama-quantize's Q4_0, in turns, with 2
threads and both sources in the page cache. Each time is a whole process's. Ours, with --no-report, holds Python's
start, the imports, any tracing, the plan, rounding, the source's digest, checking what was written, the card, and
waiting until all is on the disk. llama-quantize's holds reading, rounding and writing into the page cache. It starts
from a GGUF file, whose conversion is not timed, and its wait for the disk is timed apart.
"""

import argparse
import ctypes
import json
import mmap
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from measure import QUANTUI, Target, judge_targets, print_table, run, use_scratch_home, weight_bytes

from quantui.core.atomic_files import fsync
from quantui.core.units import parse_size

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDS, GROUP = 71, 128
LOADS = {"first load": 15, "second load": 5}
"""With the most seconds that each may take."""
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 128, "num_key_value_heads": 4, "head_dim": 128},
    "deepseek_v3": {"n_routed_experts": 128, "num_key_value_heads": 16, "first_k_dense_replace": 0, "q_lora_rank": 512},
}


def stored_shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    del tensors["lm_head.weight"]
    for name, tensor in tensors.items():
        if tensor.dim() < 3:
            yield name, tuple(tensor.shape)
            continue
        owner, fused = name.rsplit(".", 1)
        parts = fused.split("_")[:-1]
        for number in range(len(tensor)):
            for part in parts:
                yield f"{owner}.{number}.{part}_proj.weight", (tensor.shape[1] // len(parts), tensor.shape[2])


def make_model(folder: Path, family: str, hidden: int) -> dict[str, int]:
    import numpy as np
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(TOKENIZER), np.random.default_rng(0)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        **FAMILIES[family],
        vocab_size=len(tokenizer),
        hidden_size=hidden,
        moe_intermediate_size=hidden * 3 // 8,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    shapes, places = list(stored_shapes(config)), {}
    config.quantization_config = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "sym": True}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def tensors(name: str, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
        if len(shape) == 1:
            return {name: torch.ones(shape, dtype=torch.bfloat16)}
        if "_proj" not in name:
            return {name: torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02)}
        (rows, columns), module = shape, name.removesuffix(".weight")
        codes = draw.bit_generator.random_raw(rows * columns // 16).view(np.int32).reshape(-1, rows)
        # Signed, so that the weights' mean is 0 and tokens do not all choose the same experts.
        scales = torch.randn(columns // GROUP, rows).sign() * 2**-8
        return {
            f"{module}.qweight": torch.from_numpy(codes),
            f"{module}.qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
            f"{module}.scales": scales.half(),
        }

    for shard in range(SHARDS):
        own = shapes[shard * len(shapes) // SHARDS : (shard + 1) * len(shapes) // SHARDS]
        content = {name: tensor for item in own for name, tensor in tensors(*item).items()}
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        save_file(content, folder / file, {"format": "pt"})
        places |= dict.fromkeys(content, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return {"linears": sum(name.endswith(".qweight") for name in places)}


def memory_figure(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def drop_pages(scratch: Path) -> None:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    # Only read-only mappings: one that torch holds may be gone, and its addresses reused, by the time of the call.
    for start, end in re.findall(rf"(\w+)-(\w+) r--s .*{re.escape(str(scratch))}", Path("/proc/self/maps").read_text()):
        madvise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)
    for path in [*scratch.glob("model/*.safetensors"), *scratch.glob("home/packed/*/weights")]:
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def chat(scratch: Path, limit: int) -> dict[str, Any]:
    import quantui
    from quantui.backends import cached_packing, registry
    from quantui.engine import model  # noqa: F401

    registry.list_backends()  # Nor is building the kernels.
    unreclaimable = 0

    def watch() -> None:
        nonlocal unreclaimable
        while True:
            unreclaimable = max(unreclaimable, memory_figure("RssAnon"))
            if memory_figure("VmRSS") > 0.8 * limit:
                drop_pages(scratch)
            time.sleep(0.005)

    if limit:
        vars(cached_packing)["available_memory"] = lambda: limit - memory_figure("RssAnon")
        os.sync()
        drop_pages(scratch)
        threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    loaded = quantui.load(scratch / "model", context=256)
    seconds = time.perf_counter() - started
    reply = loaded.chat("你好", max_tokens=16, seed=0)
    return {
        "tokens": reply.tokens,
        "load s": seconds,
        "first token s": reply.time_to_first_token,
        "tokens/s": reply.tokens_per_second,
        "peak MB": memory_figure("VmHWM") / 1e6,
        "unreclaimable MB": max(unreclaimable, memory_figure("RssAnon")) / 1e6,
        "read from disk MB": psutil.Process().io_counters().read_bytes / 1e6,
    }


def measure(scratch: Path, family: str, hidden: int, limit: int) -> None:
    def step(*arguments: object) -> Any:
        return run([sys.executable, __file__, family, "--hidden", hidden, "--scratch", scratch, *arguments]).json()

    linears, size = step("--step", "make")["linears"], weight_bytes(scratch / "model")
    use_scratch_home(scratch)
    rows = {"first load": step("--step", "chat")}
    if limit:
        shutil.rmtree(scratch / "home" / "packed")
        limited = {f"{name}, limited": step("--step", "chat", "--memory", f"{limit / 1000}kB") for name in LOADS}
        rows |= limited
        targets = [Target(f"{name}: peak MB", row["peak MB"], most=limit / 1e6) for name, row in limited.items()]
        targets.append(Target("weights over the limit", size / limit, least=1.5))
    else:
        rows["second load"] = step("--step", "chat")
        targets = [Target(f"{name}: seconds", rows[name]["load s"], most=most) for name, most in LOADS.items()]
    replies = {tuple(row.pop("tokens")) for row in rows.values()}
    print(f"{family}: {linears:,} quantized linears in {size / 1e6:,.0f} MB")
    print_table(rows)
    judge_targets([*targets, Target("different replies", len(replies), most=1)])


def compare_rounding(scratch: Path, options: argparse.Namespace) -> None:
    def ours() -> dict[str, float]:
        plainly = ("--method", "rtn", "--format", options.format, "--threads", 2, "--device", "cpu", "--no-report")
        done = run([*QUANTUI, "quantize", options.model, "-o", scratch / "result", *plainly, "--json"])
        shutil.rmtree(scratch / "result")
        os.sync()  # Freeing its blocks is not the next program's work.
        return {"seconds": done.seconds, "until on disk": done.seconds, "MB": done.json()["size_bytes"] / 1e6}

    def theirs() -> dict[str, float]:
        seconds = run([options.llama_quantize, options.gguf, file := scratch / "peer.gguf", "Q4_0", 2]).seconds
        ended = time.monotonic()
        fsync(file)
        row = {"seconds": seconds, "until on disk": seconds + time.monotonic() - ended, "MB": file.stat().st_size / 1e6}
        file.unlink()
        os.sync()
        return row

    use_scratch_home(scratch)
    programs = {"QuantUI": ours, "llama-quantize": theirs}
    _warm_up, *turns = ({name: each() for name, each in programs.items()} for _ in range(1 + options.repeats))
    rows = {
        name: {column: statistics.median(turn[name][column] for turn in turns) for column in turns[0][name]}
        for name in programs
    }
    print_table(rows)
    ratio = rows["QuantUI"]["seconds"] / rows["llama-quantize"]["seconds"]
    judge_targets([Target("plain rounding, over llama-quantize's time", ratio, most=1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", nargs="?", choices=FAMILIES, default="qwen3_moe")
    parser.add_argument("--memory", type=parse_size, default=0, help="answer in this much memory, such as 1.5GB")
    parser.add_argument("--hidden", type=int, default=2048, help="a multiple of 1024")
    parser.add_argument("--llama-quantize", type=Path, metavar="PROGRAM", help="compare plain rounding with it")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="the mixture to round")
    parser.add_argument("--gguf", type=Path, help="the same model in F16, for llama-quantize")
    parser.add_argument("--format", default="compressed-tensors", help="of our result")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, help="timed turns, after a warm-up")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if bool(options.llama_quantize) != bool(options.gguf):
        parser.error("--llama-quantize and --gguf go together")
    if options.gguf:
        with tempfile.TemporaryDirectory() as scratch:
            compare_rounding(Path(scratch), options)
    elif options.step == "make":
        print(json.dumps(make_model(options.scratch / "model", options.family, options.hidden)))
    elif options.step:
        print(json.dumps(chat(options.scratch, options.memory)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch).resolve(), options.family, options.hidden, options.memory)


if __name__ == "__main__":
    main()
