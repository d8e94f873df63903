"""What the model card says of a result."""

import html
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from quantui.core.atomic_files import atomic_write
from quantui.core.units import format_size
from quantui.formats.registry import FORMATS, readable_formats
from quantui.models.export import runtimes_of
from quantui.models.families.granite_moe import ORIGINAL_TYPE
from quantui.results.card_text import Card
from quantui.results.record import Record, Report, shareable
from quantui.results.unmarked_cards import with_sections
from quantui.sources.headers import read_json_object
from quantui.sources.lineage import CARD_FILE, Lineage


def card_of(folder: Path, record: Record) -> Card:
    record, runtimes = shareable(record), runtimes_of(folder)
    format, lineage = record.recipe.format, record.lineage
    sizes = f"The weights take {format_size(record.size_bytes)}, and the original's {format_size(record.source_bytes)}."
    summary = _summary(lineage, format, runtimes, f"{'Converted' if record.imported else 'Made'} with QuantUI. {sizes}")
    if not record.rounded:
        summary += ["", "The weights are floats, for another tool to round or read as they are."]
    as_mixtral = ORIGINAL_TYPE in read_json_object(folder / "config.json")
    sections = {"summary": summary, "quality": _quality(record.report), "recipe": _recipe(record, as_mixtral)}
    return Card(_matter(lineage, format, runtimes), sections)


def unrecorded_card(folder: Path, format: str, lineage: Lineage) -> Card:
    """For weights that no job of QuantUI's made."""
    runtimes = runtimes_of(folder)
    made = "Saved with QuantUI, which did not quantize it and kept the linear layers' values."
    return Card(_matter(lineage, format, runtimes), {"summary": _summary(lineage, format, runtimes, made)})


def current_card(folder: Path, record: Record) -> str:
    """The card of a result that is already on disk: up to date, and with its owner's edits."""
    return card_of(folder, record).applied_to(read_card(folder / CARD_FILE, record.source))


def read_card(path: Path, source: str | None) -> str:
    """Empty if there is none. `source` is as the record beside it gives it."""
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape") if path.is_file() else ""
    if source and f"# {_as_text(source)}," not in text:
        source = PureWindowsPath(source).name  # It splits at either kind of slash.
    return with_sections(text, _as_text(source) if source else None)


def card_file(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def write_card(folder: Path, text: str) -> None:
    with atomic_write(folder / CARD_FILE) as file:
        file.write(card_file(text))


def _matter(lineage: Lineage, format: str, runtimes: list[str]) -> dict[str, Any]:
    library = next((each.library for each in readable_formats() if each.name == format), "")
    library = library or ("transformers" if "transformers" in runtimes else "")
    matter: dict[str, Any] = {"library_name": library} if library else {}
    matter |= {"tags": ["quantui", format], **lineage.licence}
    if bases := list(lineage.base_models):
        matter |= {"base_model": bases if bases[1:] else bases[0], "base_model_relation": lineage.relation}
    return matter


def _summary(lineage: Lineage, format: str, runtimes: list[str], made: str) -> list[str]:
    bases = " and ".join(lineage.base_models)
    name = lineage.name or (f"A model based on {bases}" if bases else "A language model")
    licence = lineage.licence.get("license_name") or lineage.licence.get("license")
    return [
        f"# {_as_text(name)}, in the {format} format",
        "",
        f"For {', '.join(['QuantUI', *runtimes])}.",
        "",
        f"{made} The original's licence{f', {_as_text(str(licence))},' if licence else ''} applies.",
    ]


def _quality(report: Report | None) -> list[str]:
    if report is None:
        return ["## Quality", "", "It has not been measured."]
    return [
        "## Quality",
        "",
        f"{report.verdict} On {report.tokens:,} tokens ({_as_text(report.text)}):",
        "",
        "| KL from the original | top-1 agreement | perplexity | original's perplexity |",
        "| --- | --- | --- | --- |",
        f"| {report.kl:.4f} | {report.top1:.1%} | {report.ppl:.2f} | {report.source_ppl:.2f} |",
    ]


def _recipe(record: Record, as_mixtral: bool) -> list[str]:
    recipe = record.recipe
    lines = ["## Recipe", "", "| setting | value |", "| --- | --- |"]
    lines += [f"| {name} | {_as_text(value)} |" for name, value in _recipe_rows(record).items()]
    if record.imported:
        return lines
    lines += ["", "`quantui.json` holds the whole recipe."]
    if as_mixtral or (recipe.has_effort and not recipe.keep_basis):
        folded = "Changes of basis are folded into these weights"
        if as_mixtral:
            folded = "It is saved as a Mixtral, which transformers loads, with Granite's multipliers folded in"
        lines += [
            "",
            f"{folded}, so adapters (LoRA) trained on the original will not "
            "work with them. Quantize with `--keep-basis` for a model that takes such adapters.",
        ]
    if recipe.target_size is not None and (caution := FORMATS[recipe.format].mixed_caution):
        lines += ["", caution]
    return lines


def _recipe_rows(record: Record) -> dict[str, str]:
    recipe = record.recipe
    rows = {"original": f"{record.source}, commit {record.revision}"} if record.revision else {}
    rows["method"] = recipe.method_label + f", {recipe.effort} effort" * recipe.has_effort
    if record.imported:
        rows["method"] = "not known: the original was already quantized, and its values are kept"
    rows["weights"] = str(record.scheme) if record.rounded else f"floats, scaled for {record.scheme}"
    if recipe.target_size is not None:
        rows["weights"] = f"a width for each layer, to fill {format_size(recipe.target_size)}"
    if record.calibration_tokens:
        texts = "; ".join(recipe.calibration) or "the built-in text"
        rows["calibration"] = f"{record.calibration_tokens:,} tokens of {texts}, seed {recipe.seed}"
    return rows


def _as_text(name: str) -> str:
    return re.sub(r"[\[|`*\\]", lambda mark: f"&#{ord(mark[0])};", html.escape(" ".join(name.split())))
