"""Takes a small random model of one type through the whole product. Run as a module, it rewrites the docs' table."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quantui
from quantui.checkpoint.reader import Checkpoint
from quantui.families.architecture import architecture_of
from quantui.families.skeleton import UnsupportedModelError
from quantui.families.streamed import StreamedModel
from tests.families.tiny_configs import save_tiny_family

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- sweep -->\n).*?(?=<!-- end -->)", re.DOTALL)
TOKENS = torch.randint(3, 250, (40,), generator=torch.Generator().manual_seed(0))
SMALL_JOB = {"samples": 2, "length": 40, "effort": "fast", "report": False, "threads": 1}


def distance(found, wanted):
    """The median over tokens, since a token that rounding sends to another expert is far off in a random model."""
    wanted = wanted[:, : found.shape[1]]
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median())


@torch.no_grad()
def own_logits(model):
    return model(input_ids=TOKENS[None], use_cache=False).logits[0].float()


@torch.no_grad()
def streamed_logits(folder, trust_remote_code=False):
    checkpoint = Checkpoint.open(folder, trust_remote_code=trust_remote_code)
    model = StreamedModel(checkpoint, len(TOKENS), torch.device("cpu"))
    hidden = model.embed(TOKENS[None])
    for index in range(model.architecture.blocks):
        for layout in model.layouts(index):
            hidden = model.branch(index, layout)(hidden)
    return model.logits(model.final_norm()(hidden).flatten(0, -2))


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
    model = quantui.load(result, context=64, threads=1)
    error = distance(model.logits(TOKENS.tolist()), wanted)
    # Deep random mixtures magnify the least rounding. Unrelated logits would be off by 1.4.
    assert 0 < error < 0.2, f"The 8-bit result is off by {error:.3f}."
    assert model.chat("Hi", max_tokens=3, temperature=0).finish_reason

    architecture = architecture_of(Checkpoint.open(result).source)
    return "works, " + ("in transformers on our kernels" if architecture.structure else "in the native engine")


def documented():
    """Each type's row in the docs, if they were written for the installed transformers."""
    table = TABLE.search(PAGE.read_text(encoding="utf-8"))[0]
    rows = re.findall(r"^\| (.+?) \| \d+ \| (.+) \|$", table, re.MULTILINE)
    current = f"transformers {transformers.__version__} " in table
    return {name: row for row, names in rows if current for name in re.findall("`(.+?)`", names)}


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
