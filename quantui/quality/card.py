"""The model card that goes with a result."""

import html
from pathlib import Path

from quantui.checkpoint.source import Source
from quantui.formats import DEFAULT_FORMAT
from quantui.quality.record import Record
from quantui.units import format_size

_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "rtn": "plain rounding"}


def write_card(folder: Path, record: Record, runtimes: list[str]) -> None:
    recipe, report = record.recipe, record.report
    scheme = record.scheme if recipe.target_size is None else "a width for each layer"
    lines = [
        *_opening(record.source, record.revision, recipe.format, runtimes),
        "",
        f"Made with QuantUI by {_METHODS[recipe.method]}: {scheme}. The weights take "
        f"{format_size(record.size_bytes)}, and the original's {format_size(record.source_bytes)}. "
        "The original's licence applies, and `quantui.json` holds the whole recipe.",
    ]
    if not recipe.rounds:
        lines += ["", "The weights are floats, for another tool to round or read as they are."]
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
    if recipe.target_size is not None and recipe.format == DEFAULT_FORMAT:
        lines += ["", "Do not load it with `dequantize=True`, which makes transformers give every layer one width."]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_conversion_card(folder: Path, source: Source, format: str, runtimes: list[str]) -> None:
    lines = _opening(source.name, source.revision, format, runtimes)
    lines += ["", "Converted with QuantUI, which kept the linear layers' values. The original's licence applies."]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _opening(source: str, revision: str | None, format: str, runtimes: list[str]) -> list[str]:
    lines = ["---", f"library_name: {'gguf' if format == 'gguf' else 'transformers'}", f"tags: [quantui, {format}]"]
    if revision:
        lines += [f'base_model: "{source}"', "base_model_relation: quantized"]
    # A folder's full path means nothing to a reader, and may name its owner.
    title = f"# {_as_text(source if revision else Path(source).name)}, in the {format} format"
    return [*lines, "---", "", title, "", f"For {', '.join(['QuantUI', *runtimes])}."]


def _as_text(name: str) -> str:
    return html.escape(" ".join(name.split())).replace("[", "&#91;")
