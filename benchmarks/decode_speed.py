"""Decoding a 4-bit model must be 2.5x as fast as transformers on the original, and add a KL of at most 0.01.

python benchmarks/decode_speed.py [--source MODEL] [--quantized FOLDER]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, DynamicCache

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from quantui.calibration.text import held_out_text
from quantui.checkpoint.reader import Checkpoint
from quantui.families.architecture import describe
from quantui.pipeline.job import run_job
from quantui.recipe import Recipe
from quantui.runtime.bench import bench
from quantui.runtime.model import load
from quantui.runtime.native import HEAD_GROUP
from quantui.weights import QuantizedWeight

MIN_SPEEDUP = 2.5
MAX_KL = 0.01


@torch.inference_mode()
def transformers_rate(source: str, dtype: torch.dtype, steps: int = 16) -> float:
    """Tokens/s at the median step, on a nearly empty cache. Both favour transformers."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    cache, seconds = DynamicCache(), []
    for token in range(steps):
        started = perf_counter()
        model(torch.tensor([[token]]), cache=cache)
        seconds.append(perf_counter() - started)
    return 1 / median(seconds)


def added_kl(folder: Path, backend: str, threads: int, windows: int, length: int = 512) -> float:
    """Mean KL from the same quantized weights in float32, on windows spread over the held-out text."""
    tokens = Checkpoint.open(folder).tokenizer().encode(held_out_text(), verbose=False)
    starts = [index * (len(tokens) - length) // windows for index in range(windows)]
    models = [load(folder, backend=name, threads=threads) for name in ("torch", backend)]
    total = 0.0
    for start in starts:
        exact, fast = (model.logits(tokens[start : start + length]).log_softmax(-1) for model in models)
        total += (exact.exp() * (exact - fast)).sum(-1).mean().item()
    return total / windows


def work_per_token(folder: Path) -> tuple[int, float]:
    """Operations in the blocks' linears, and bytes of weights read when decoding."""
    checkpoint = Checkpoint.open(folder)
    architecture = describe(checkpoint.config)
    operations, size = 0, architecture.vocab * architecture.hidden * (1 / 2 + 2 / HEAD_GROUP)
    for name, (rows, columns) in architecture.linear_shapes().items():
        weight = checkpoint.linear(name)
        if not isinstance(weight, QuantizedWeight) or weight.scheme.bits != 4:
            sys.exit(f"{folder} is not a 4-bit model throughout.")
        operations += 2 * rows * columns
        size += weight.packed.nbytes + weight.scales.numel() * (2 if weight.zeros is None else 3)
    return operations, size


def measure(folder: Path, options: argparse.Namespace) -> bool:
    operations, size = work_per_token(folder)
    runs = [bench(folder, threads=options.threads) for _ in range(options.repeats)]
    prompt = median(run.prefill_tokens_per_second for run in runs)
    decode = median(run.decode_tokens_per_second for run in runs)
    print(f"{runs[0].backend}, {options.threads} threads, load {median(run.load_seconds for run in runs):.2f} s")
    print(f"prompt  {prompt:7.1f} tokens/s  {prompt * operations / 1e9:5.0f} GOP/s")
    print(f"decode  {decode:7.1f} tokens/s  {decode * size / 1e9:5.1f} GB/s", flush=True)

    torch.set_num_threads(options.threads)
    peers = {dtype: transformers_rate(options.source, dtype) for dtype in (torch.float32, torch.bfloat16)}
    for dtype, rate in peers.items():
        print(f"transformers, {dtype}: {rate:.1f} tokens/s")
    speedup = decode / max(peers.values())
    print(f"speed-up {speedup:.2f}x (target {MIN_SPEEDUP}x)", flush=True)

    kl = added_kl(folder, runs[0].backend, options.threads, options.windows)
    print(f"KL added by the engine {kl:.4f} (target {MAX_KL})")
    return speedup >= MIN_SPEEDUP and kl <= MAX_KL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantized", type=Path, help="a 4-bit result of the source; by default one is made")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--windows", type=int, default=2, help="windows of 512 tokens for the KL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.quantized
        if folder is None:
            folder = run_job(options.source, Path(scratch, "model"), Recipe(method="rtn"), report=False).output
        return 0 if measure(folder, options) else 1


if __name__ == "__main__":
    sys.exit(main())
