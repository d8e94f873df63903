"""The model card that goes with a result."""

import html
from pathlib import Path

from quantui.quality.record import Record
from quantui.units import format_size

_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "rtn": "plain rounding"}


def write_card(folder: Path, record: Record) -> None:
    recipe, report = record.recipe, record.report
    # A folder's full path means nothing to a reader, and may name its owner.
    source = _as_text(record.source if record.revision else Path(record.source).name)
    scheme = record.scheme if recipe.target_size is None else "a width for each layer, listed in `config.json`"
    lines = ["---", "library_name: transformers", "tags: [quantui, compressed-tensors]"]
    if record.revision:
        lines += [f'base_model: "{record.source}"', "base_model_relation: quantized"]
    lines += [
        "---",
        "",
        f"# {source}, quantized",
        "",
        f"Quantized with QuantUI by {_METHODS[recipe.method]}: {scheme}. The weights take "
        f"{format_size(record.size_bytes)}, down from {format_size(record.source_bytes)}. "
        "The original's licence applies, and `quantui.json` holds the whole recipe.",
    ]
    if report:
        lines += [
            "",
            f"{report.verdict} On {report.tokens:,} tokens ({_as_text(report.text)}):",
            "",
            "| KL from the original | top-1 agreement | perplexity | original's perplexity |",
            "| --- | --- | --- | --- |",
            f"| {report.kl:.4f} | {report.top1:.1%} | {report.ppl:.2f} | {report.source_ppl:.2f} |",
        ]
    if recipe.method != "rtn" and not recipe.keep_basis:
        lines += [
            "",
            "Changes of basis are folded into these weights, so adapters (LoRA) trained on the original will not "
            "work with them. Quantize with `--keep-basis` for a model that takes such adapters.",
        ]
    if recipe.target_size is not None:
        lines += ["", "Do not load it with `dequantize=True`, which makes transformers give every layer one width."]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _as_text(name: str) -> str:
    return html.escape(" ".join(name.split())).replace("[", "&#91;")
