"""Verifies the CUDA path on the first GPU: its tests, then its speed on a random model of Llama-3-8B's shape.

python benchmarks/gpu.py [--scratch FOLDER]

It needs pytest and 25 GB of disk, but no network, gradio or datasets. The targets are for an H100.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace

import torch
from measure import Target, judge_targets, print_table
from transformers import AutoModelForCausalLM, LlamaConfig

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import quantui  # noqa: E402
from quantui.backends.cuda.gpu_stage import GpuStage  # noqa: E402
from quantui.backends.cuda.graphs import Recorder  # noqa: E402
from quantui.backends.cuda.int4 import Int4Linear  # noqa: E402
from quantui.backends.cuda.linear import Norm, TritonLinear  # noqa: E402
from quantui.backends.cuda.parts import Part  # noqa: E402
from quantui.backends.cuda.weights import StoredWeights  # noqa: E402
from quantui.backends.registry import choose_backend  # noqa: E402
from quantui.calibration.text import held_out_text  # noqa: E402
from quantui.engine.bench import bench  # noqa: E402
from quantui.formats.reader import Checkpoint  # noqa: E402
from quantui.hardware.gpu import CONTEXT_BYTES  # noqa: E402
from quantui.models.registry import running_spec  # noqa: E402
from tests.tiny_models import byte_tokenizer  # noqa: E402

GPU = torch.device("cuda:0")
HARDWARE_TESTS = [f"tests/cuda/test_{name}.py" for name in ("kernels", "decoder", "families", "pictures", "quantizing")]
PROMPT = "Hello"
TIMED_BLOCKS = 16


@dataclass(frozen=True)
class Size:
    blocks: int = 32
    hidden: int = 4096
    intermediate: int = 14_336
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128_256
    samples: int = 128
    length: int = 2048
    prompt_tokens: int = 512
    new_tokens: int = 128


def save_random_model(folder: Path, size: Size) -> torch.nn.Module:
    config = LlamaConfig(
        num_hidden_layers=size.blocks,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocab,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with GPU:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, max_shard_size="5GB")
    byte_tokenizer().save_pretrained(folder)
    return model


def transformers_rate(model: torch.nn.Module, tokens: int) -> float:
    """At the median step of greedy decoding. With a static cache, `generate` compiles the step into a CUDA graph."""
    times: list[float] = []
    model.generate(
        torch.tensor([byte_tokenizer().encode(PROMPT)]).to(GPU),
        streamer=SimpleNamespace(put=lambda token: times.append(perf_counter()), end=lambda: None),
        cache_implementation="static",
        do_sample=False,
        eos_token_id=None,
        max_new_tokens=tokens,
    )
    if not hasattr(model, "_compiled_call"):
        sys.exit("transformers did not compile its step, so it would be an unfair peer.")
    return 1 / median(after - before for before, after in pairwise(times[1:]))


def chat_rate(folder: Path, tokens: int) -> float:
    model = quantui.load(folder, backend="cuda")
    times = [perf_counter() for _ in model.stream(PROMPT, temperature=0, max_tokens=tokens)]
    return 1 / median(after - before for before, after in pairwise(times))


def kernel_shares(folder: Path) -> dict[str, dict[str, float]]:
    """Each linear's bytes a second for one token, over the card's rated bandwidth, with many blocks in one graph."""
    card, checkpoint = torch.cuda.get_device_properties(GPU), Checkpoint.open(folder)
    bandwidth = 2 * card.memory_bus_width / 8 * card.memory_clock_rate * 1000
    spec = running_spec(checkpoint.source)
    part, weights = Part(spec.graph, range(min(TIMED_BLOCKS, spec.blocks))), StoredWeights(checkpoint, 8, spec.tied)
    layers = GpuStage(part, weights, GPU, lambda linear, norm: linear).program.linears
    hidden, norm = torch.randn(1, spec.hidden, device=GPU), Norm(torch.ones(spec.hidden, device=GPU), 1e-5)

    def seconds(linears: list[TritonLinear] | list[Int4Linear], inputs: torch.Tensor | None) -> float:
        def step() -> None:
            for linear in linears:
                linear.forward(hidden, norm) if inputs is None else linear.add_to_residual(inputs, hidden)

        step()
        return Recorder(GPU).seconds(step)

    rows = {}
    for place, name in enumerate(("qkv", "output", "gate_up", "down")):
        ours = layers[place::4]
        inputs = torch.randn(1, ours[0].columns, device=GPU).bfloat16() if name in ("output", "down") else None
        least = sum(linear.words.nbytes + linear.scales.nbytes for linear in ours) / bandwidth
        rows[name] = least, seconds(ours, inputs), seconds(list(map(Int4Linear, ours)), inputs)
    rows["block"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    return {
        name: {"Triton": least / ours, "torch int4": least / theirs} for name, (least, ours, theirs) in rows.items()
    }


def peak_vram(work):
    """What `work` returns, and the most that torch took from the driver meanwhile."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(GPU)
    return work(), torch.cuda.max_memory_reserved(GPU)


def measure(scratch: Path, size: Size, tests: subprocess.Popen) -> list[Target]:
    source, result, text = scratch / "source", scratch / "result", scratch / "text.txt"
    peer = save_random_model(source, size)
    transformers_rate(peer, size.new_tokens)  # It compiles while the tests run. Nothing is timed until they end.
    tests.wait()
    peer_rate = transformers_rate(peer, size.new_tokens)
    print(f"transformers, compiled bf16: {peer_rate:.1f} tokens/s", flush=True)
    del peer
    torch.compiler.reset()

    tokens, passage = size.samples * size.length, held_out_text()
    text.write_text(passage * (2 * tokens // len(passage) + 1), encoding="utf-8")
    options = {
        "effort": "fast",
        "samples": size.samples,
        "length": size.length,
        "calibration": text,
        "device": str(GPU),
    }
    plan = quantui.plan(source, **options)
    job, job_vram = peak_vram(partial(quantui.quantize, source, result, **options))
    print(f"quantizing and scoring: {job.seconds:.0f} s, KL {job.report.kl:.4f}", flush=True)

    rate, chat_vram = peak_vram(partial(chat_rate, result, size.new_tokens))
    batched = bench(result, backend="cuda", prompt_tokens=size.prompt_tokens, new_tokens=size.new_tokens, batch=8)
    print(f"chat: {rate:.1f} tokens/s; {batched}", flush=True)
    print_table(shares := kernel_shares(result))
    return [
        Target("pytest's exit status", tests.returncode, 0, 0),
        Target("decoding over transformers' compiled bf16", rate / peer_rate, least=2.5),
        Target("matrix-vector kernel over rated bandwidth", shares["block"]["Triton"], least=0.7),
        Target("seconds for --effort fast", job.seconds, most=300),
        Target("calibration tokens", job.calibration_tokens, tokens, tokens),
        Target("VRAM to quantize: plan/peak", (plan.quantize_vram_bytes - CONTEXT_BYTES) / job_vram, least=0.95),
        Target("VRAM to chat: plan/peak", (plan.chat_vram_bytes - CONTEXT_BYTES) / chat_vram, least=0.95),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", type=Path, help="where the models go; by default, the temporary folder")
    options = parser.parse_args()
    try:
        choose_backend("cuda")
    except quantui.QuantUIError as error:
        sys.exit(str(error))
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}", flush=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *HARDWARE_TESTS]
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch, subprocess.Popen(command, cwd=ROOT) as tests:
        targets = measure(Path(scratch), Size(), tests)
    judge_targets(targets)


if __name__ == "__main__":
    main()
