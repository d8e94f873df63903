"""The KL that the engine adds, against transformers in float32 on the same dequantized weights.

    python benchmarks/engine_kl.py trained MODEL ...           results or GGUF files
    python benchmarks/engine_kl.py families [CASE ...]         a small random model of each family, at 4 bits
    python benchmarks/engine_kl.py types [TYPE ...] --llama DIR    a small random Llama, all in one GGUF type

It times nothing, so the machine may be busy. It fails if a target is missed.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from measure import Rows, Target, empty_weight_cache, judge_targets, print_table, run
from torch import Tensor

import quantui
from quantui.backends.decoder import Decoder, Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.opening import open_decoder
from quantui.calibration.activations import Store
from quantui.calibration.text import held_out_text
from quantui.evaluation.score import Original, scoring_text
from quantui.formats.reader import Checkpoint
from quantui.hardware.memory import available_memory
from quantui.models.streamed import StreamedModel

sys.path.append(str(Path(__file__).parents[1]))
from tests.formats.gguf_cases import VOCAB, save_tokenizer
from tests.formats.gguf_family_cases import CASES, WIDE
from tests.tiny_models import save_tiny_model

MOST_KL, LENGTH, DECODED, FAULT_PERIOD = 0.01, 512, 32, 16
CACHES = {"KL": 16, "KL, 8-bit cache": 8}
ROUNDING_KL = 0.3
"""What plain rounding to 4 bits costs SmolLM2-135M-Instruct."""
FLOATS = {"F16", "BF16"}
TYPES = [*sorted({kind.name for kind in gguf.quants._type_traits} - FLOATS - {"NVFP4"}), *sorted(FLOATS)]
"""Those that the `gguf` package decodes, and llama-quantize makes."""
Models = Iterator[tuple[str, Path, float]]
"""Each with its name, and what its logits are multiplied by."""


def trained(args: argparse.Namespace, scratch: Path) -> Models:
    return ((name, Path(name), 1.0) for name in args.names)


def families(args: argparse.Namespace, scratch: Path) -> Models:
    for name in args.names or [name for name, case in CASES.items() if not case.slow]:
        # With a tied head, a random model is sure that each token repeats, whatever its blocks do.
        settings = CASES[name].settings | {"vocab_size": VOCAB, "tie_word_embeddings": False}
        source = save_tiny_model(scratch / name, CASES[name].model_type, **settings)
        yield name, *round_and_sharpen(source, args, scratch)


def types(args: argparse.Namespace, scratch: Path) -> Models:
    source, text, matrix = scratch / "source", scratch / "text.txt", scratch / "imatrix.gguf"
    save_tokenizer(save_tiny_model(source, "llama", torch.float32, vocab_size=VOCAB, **WIDE))
    floats = next(quantui.convert(source, scratch / "floats", format="gguf").output.glob("*.gguf"))
    gain = round_and_sharpen(source, args, scratch)[1]
    text.write_text(held_out_text(), encoding="utf-8")
    windows = ["-f", text, "--chunks", 1, "--process-output", "-t", args.threads]
    run([args.llama / "llama-imatrix", "-m", floats, *windows, "-o", matrix])
    for name in args.names or TYPES:
        # No importance matrix covers the embeddings, and the narrowest types need one.
        table = "Q2_K" if name.startswith(("IQ1", "IQ2", "IQ3_XXS")) else name
        chosen = ["--tensor-type", f"blk={name}", "--output-tensor-type", name, "--token-embedding-type", table]
        file = scratch / f"{name}.gguf"
        run([args.llama / "llama-quantize", "--imatrix", matrix, *chosen, floats, file, "Q8_0", args.threads])
        if (found := {each.tensor_type.name for each in gguf.GGUFReader(file).tensors}) != {name, table, "F32"}:
            sys.exit(f"llama-quantize made {', '.join(sorted(found))} when asked for {name}. Try a newer one.")
        yield name, file, gain


KINDS = {"trained": trained, "families": families, "types": types}


def round_and_sharpen(source: Path, args: argparse.Namespace, scratch: Path) -> tuple[Path, float]:
    """A random model at 4 bits, and the gain on its logits at which rounding costs it as much as a trained one."""
    options = {"method": "rtn", "report": False, "threads": args.threads, "keep_basis": True}
    rounded = quantui.quantize(source, scratch / f"{source.name}-4-bit", **options).output
    wanted, found = (reference(Checkpoint.open(model), args.windows, scratch)[1] for model in (source, rounded))
    low, high = 2.0**-6, 2.0**10
    while high > 1.01 * low:
        gain = math.sqrt(low * high)
        low, high = (gain, high) if divergence(wanted, found, gain).mean() < ROUNDING_KL else (low, gain)
    return rounded, high


def divergence(wanted: Tensor, found: Tensor, gain: float) -> Tensor:
    wanted, found = ((gain * logits).log_softmax(-1) for logits in (wanted, found))
    return (wanted.exp() * (wanted - found)).sum(-1)


@torch.no_grad()
def reference(checkpoint: Checkpoint, windows: int, scratch: Path) -> tuple[Tensor, Tensor]:
    """Windows of the built-in text, and their logits from transformers' own modules, filled a sublayer at a time."""
    cpu, text = torch.device("cpu"), scoring_text(checkpoint.tokenizer(), None, windows, LENGTH)
    original = Original(StreamedModel(checkpoint, cpu), text, Store(scratch, available_memory() // 4, cpu))
    original.run_alone(lambda: None)
    return text.windows, torch.cat(list(original.logits()))


def engine_logits(decoder: Decoder, windows: Tensor) -> Tensor:
    """Of each token but a window's last. The end of a window is decoded a token at a time."""
    rows = []
    for tokens in windows[:, :-1].tolist():
        starts = [*range(0, len(tokens) - DECODED, PROMPT_CHUNK), *range(len(tokens) - DECODED, len(tokens))]
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
            rows.append(decoder.forward([Step(0, start, tokens[start:end], end - start)]))
    return torch.from_numpy(np.concatenate(rows))


def scores(model: Path, gain: float, args: argparse.Namespace, scratch: Path) -> dict[str, float]:
    checkpoint, row = Checkpoint.open(model), {}
    windows, wanted = reference(checkpoint, args.windows, scratch)
    for column, bits in CACHES.items():
        decoder = open_decoder(checkpoint, args.backend, LENGTH, args.threads, cache_bits=bits)[1]
        each = divergence(wanted, engine_logits(decoder, windows), gain)
        row |= {column: float(each.mean())} | ({"median": float(each.median())} if bits == 16 else {})
    if args.kind != "trained":
        wrong = torch.arange(LENGTH) % FAULT_PERIOD == 1
        faulty = engine_logits(decoder, torch.where(wrong, windows.roll(LENGTH // 2, 1), windows))
        row["KL of a fault"] = float(divergence(wanted, faulty, gain).view(len(windows), -1)[:, ~wrong[:-1]].mean())
    entropy = torch.distributions.Categorical(logits=gain * wanted).entropy().mean()
    return row | {"entropy": float(entropy), "native": not decoder.general_path}


def targets(rows: Rows) -> Iterator[Target]:
    for name, row in rows.items():
        yield from (Target(f"{name}: {column}", row[column], most=MOST_KL) for column in CACHES)
        if "KL of a fault" in row:
            yield Target(f"{name}: KL of a fault", row["KL of a fault"], least=MOST_KL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--windows", type=int, default=2, help=f"of {LENGTH} tokens")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if (known := {"families": CASES, "types": TYPES}.get(args.kind)) and (unknown := {*args.names} - {*known}):
        parser.error(f"{min(unknown)} is none of {', '.join(known)}.")
    if not {"trained": args.names, "types": args.llama}.get(args.kind, True):
        parser.error("`trained` needs a model, and `types` needs --llama.")

    torch.set_num_threads(args.threads)
    rows: Rows = {}
    with tempfile.TemporaryDirectory() as scratch, empty_weight_cache():
        for name, model, gain in KINDS[args.kind](args, Path(scratch)):
            rows[name] = scores(model, gain, args, Path(scratch))
            print(name, rows[name], file=sys.stderr, flush=True)
    print(f"A fault is one wrong token in {FAULT_PERIOD}, scored at the others. `native` is 0 on the general path.")
    print_table(rows)
    judge_targets(targets(rows))


if __name__ == "__main__":
    main()
