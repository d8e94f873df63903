"""Takes a small random model of one type through the whole product. Run as a module, it rewrites the docs' table."""

import copy
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quantui
from quantui.formats.reader import Checkpoint
from quantui.models.registry import model_spec
from quantui.models.skeleton import UnsupportedModelError
from quantui.models.streamed import StreamedModel
from tests.models.tiny_configs import save_tiny_family

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- sweep -->\n).*?(?=<!-- end -->)", re.DOTALL)
TOKENS = torch.randint(3, 250, (40,), generator=torch.Generator().manual_seed(0))
SMALL_JOB = {"samples": 2, "length": 40, "effort": "fast", "report": False, "threads": 1}
IN_A_BLOCK = re.compile(r"\.\d+\.")
QUARTILE, NOISE_MARGIN = 0.25, 2.5


def distance(found, wanted, quantile=0.5):
    """A quantile over tokens, since a token that rounding sends to another expert is far off in a random model."""
    wanted = wanted[:, : found.shape[1]]
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).quantile(quantile))


@torch.no_grad()
def own_logits(model):
    return model(input_ids=TOKENS[None], use_cache=False).logits[0].float()


@torch.no_grad()
def streamed_logits(folder, trust_remote_code=False):
    checkpoint = Checkpoint.open(folder, trust_remote_code=trust_remote_code)
    model = StreamedModel(checkpoint, torch.device("cpu"))
    hidden = model.embed(TOKENS[None])
    for index in range(model.spec.blocks):
        for number in model.sublayers(index):
            hidden = model.load(index, number)(hidden)
    return model.logits(model.head_input(hidden).flatten(0, -2))


def rounded(weight):
    step = weight.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return torch.nn.Parameter((weight / step).round() * step, requires_grad=False)


def check_result(result, original):
    """Random models differ a hundredfold in how they magnify rounding, so the bound is each one's own noise."""
    wanted, plain = own_logits(original), copy.deepcopy(original)
    for name, weight in plain.named_parameters():
        if weight.ndim > 1 and IN_A_BLOCK.search(name):
            weight.copy_(rounded(weight))
    noise = distance(own_logits(plain), wanted, QUARTILE)
    stored = streamed_logits(result)
    error = distance(stored, wanted, QUARTILE)
    assert 0 < error < NOISE_MARGIN * noise, f"The weights are off by {error:.4f}, and plain rounding by {noise:.4f}."

    exact, native = (quantui.load(result, backend=backend, context=64, threads=1) for backend in ("torch", "auto"))
    assert distance(exact.logits(TOKENS.tolist()), stored) < 1e-4, "Chat runs another model than the one stored."
    head = plain.get_output_embeddings()
    head.weight = rounded(head.weight)  # The native kernels round the head, and the activations, to 8 bits too.
    noise = distance(own_logits(plain), wanted, QUARTILE)
    error = distance(native.logits(TOKENS.tolist()), stored, QUARTILE)
    assert error < NOISE_MARGIN * noise, f"The kernels are off by {error:.4f}, and plain rounding by {noise:.4f}."
    assert native.chat("Hi", max_tokens=3, temperature=0).finish_reason


def outcome(model_type, folder, method="gptq"):
    """The row of the table that the type belongs in. Fails if it neither works nor is refused in the plan."""
    source, result = folder / "source", folder / "result"
    original = save_tiny_family(source, model_type)
    try:
        quantui.plan(source, length=len(TOKENS))
    except UnsupportedModelError as refusal:
        return f"refused, since {refusal.reason.partition(' (')[0]}"
    wanted = own_logits(original)
    assert distance(streamed_logits(source), wanted) < 1e-3, "A block at a time differs from transformers."

    quantui.quantize(source, result, method=method, bits=8, **SMALL_JOB)
    check_result(result, original)

    spec = model_spec(Checkpoint.open(source).source)
    return "works, " + ("in the native engine" if not isinstance(spec.graph, str) else "in transformers on our kernels")


def documented():
    """Each type's row in the docs."""
    table = TABLE.search(PAGE.read_text(encoding="utf-8"))[0]
    rows = re.findall(r"^\| (.+?) \| \d+ \| (.+) \|$", table, re.MULTILINE)
    return {name: row for row, names in rows for name in re.findall("`(.+?)`", names)}


def main():
    rows = defaultdict(list)
    for model_type in MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            rows[outcome(model_type, Path(folder))].append(f"`{model_type}`")
    write_table(rows)


def write_table(rows):
    lines = [f"transformers {transformers.__version__} has {len(MODEL_TYPES)} causal types.", ""]
    lines += ["| outcome | count | types |", "| --- | --- | --- |"]
    for row in sorted(rows, key=lambda row: (row.startswith("refused"), "native" not in row, -len(rows[row]))):
        lines.append(f"| {row} | {len(rows[row])} | {', '.join(rows[row])} |")
    PAGE.write_text(TABLE.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
