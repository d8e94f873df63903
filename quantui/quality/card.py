"""The model card that goes with a result."""

import html
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import yaml
from huggingface_hub import metadata_load, try_to_load_from_cache

from quantui.checkpoint.encoding import named_numbers
from quantui.checkpoint.headers import read_json_object
from quantui.checkpoint.source import Source
from quantui.formats import DEFAULT_FORMAT, runtimes_for
from quantui.quality.record import BUILT_IN_TEXT, Record
from quantui.units import format_size

CARD_FILE = "README.md"
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "rtn": "plain rounding"}
_LICENCE_KEYS = ("license", "license_name", "license_link")
_HUB_DATASET = re.compile(r"\w[\w.-]*/[\w-]+(\.\d[\w.-]*)?(,.*)?", re.ASCII)

Licence = dict[str, str]
"""The keys of a card's front matter that name its licence."""


def write_card(folder: Path, record: Record, runtimes: list[str]) -> None:
    text = _card(record, runtimes, _known_licence(record.source, record.revision))
    (folder / CARD_FILE).write_text(text, encoding="utf-8")


def write_conversion_card(folder: Path, source: Source, format: str, runtimes: list[str]) -> None:
    name = source.name if source.revision else _leaf(source.name)
    licence = licence_in(source.folder / CARD_FILE)
    lines = _opening(name, source.revision, format, runtimes, licence)
    lines += ["", f"Converted with QuantUI, which kept the linear layers' values. {_terms(licence)}"]
    (folder / CARD_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def standing_card(folder: Path, record: Record, licence: Licence | None = None) -> str:
    """The card of a result that is already on disk."""
    widths = named_numbers(read_json_object(folder / "config.json").get("quantization_config"), "bits", "num_bits")
    runtimes = runtimes_for(record.recipe.format, [replace(record.scheme, bits=bits) for bits in widths])
    runtimes = [runtime for runtime in runtimes if runtime != "transformers" or record.transformers_loads]
    licence = licence or _known_licence(record.source, record.revision) or licence_in(folder / CARD_FILE)
    return _card(record, runtimes, licence)


def _card(record: Record, runtimes: list[str], licence: Licence) -> str:
    record = shareable(record)
    recipe, report = record.recipe, record.report
    lines = [
        *_opening(record.source, record.revision, recipe.format, runtimes, licence),
        "",
        f"Made with QuantUI. The weights take {format_size(record.size_bytes)}, "
        f"and the original's {format_size(record.source_bytes)}. {_terms(licence)}",
    ]
    if not recipe.rounds:
        lines += ["", "The weights are floats, for another tool to round or read as they are."]
    lines += ["", "## Quality", ""]
    if report:
        lines += [
            f"{report.verdict} On {report.tokens:,} tokens ({_as_text(report.text)}):",
            "",
            "| KL from the original | top-1 agreement | perplexity | original's perplexity |",
            "| --- | --- | --- | --- |",
            f"| {report.kl:.4f} | {report.top1:.1%} | {report.ppl:.2f} | {report.source_ppl:.2f} |",
        ]
    else:
        lines += ["It has not been measured."]
    lines += ["", "## Recipe", "", "| setting | value |", "| --- | --- |"]
    lines += [f"| {name} | {_as_text(value)} |" for name, value in _recipe_rows(record).items()]
    lines += ["", "`quantui.json` holds the whole recipe."]
    if recipe.method != "rtn" and not recipe.keep_basis:
        lines += [
            "",
            "Changes of basis are folded into these weights, so adapters (LoRA) trained on the original will not "
            "work with them. Quantize with `--keep-basis` for a model that takes such adapters.",
        ]
    if recipe.target_size is not None and recipe.format == DEFAULT_FORMAT:
        lines += ["", "Do not load it with `dequantize=True`, which makes transformers give every layer one width."]
    return "\n".join(lines) + "\n"


def shareable(record: Record) -> Record:
    """Without paths, which may name their owner; warnings, which quote paths; and passages of a private text."""
    calibration = (each if _HUB_DATASET.fullmatch(each) else _leaf(each) for each in record.recipe.calibration)
    report = record.report
    if report and report.text != BUILT_IN_TEXT:
        report = replace(report, passages=())
    return replace(
        record,
        source=record.source if record.revision else _leaf(record.source),
        recipe=replace(record.recipe, calibration=tuple(calibration)),
        warnings=[],
        report=report,
    )


def _known_licence(source: str, revision: str | None) -> Licence:
    """From the original's card, if that is on this machine."""
    card = try_to_load_from_cache(source, CARD_FILE, revision=revision) if revision else str(Path(source, CARD_FILE))
    return licence_in(Path(card)) if isinstance(card, str) else {}


def licence_in(card: Path) -> Licence:
    with suppress(OSError, ValueError, yaml.YAMLError):
        matter = metadata_load(card) or {}
        return {key: matter[key] for key in _LICENCE_KEYS if isinstance(matter.get(key), str)}
    return {}


def _recipe_rows(record: Record) -> dict[str, str]:
    recipe = record.recipe
    rows = {"original": f"{record.source}, commit {record.revision}" if record.revision else record.source}
    rows["method"] = _METHODS[recipe.method] + ("" if recipe.method == "rtn" else f", {recipe.effort} effort")
    rows["weights"] = str(record.scheme)
    if recipe.target_size is not None:
        rows["weights"] = f"a width for each layer, to fill {format_size(recipe.target_size)}"
    if record.calibration_tokens:
        texts = "; ".join(recipe.calibration) or "the built-in text"
        rows["calibration"] = f"{record.calibration_tokens:,} tokens of {texts}, seed {recipe.seed}"
    return rows


def _opening(source: str, revision: str | None, format: str, runtimes: list[str], licence: Licence) -> list[str]:
    matter = {"library_name": "gguf" if format == "gguf" else "transformers", "tags": ["quantui", format], **licence}
    if revision:
        matter |= {"base_model": source, "base_model_relation": "quantized"}
    return [
        f"---\n{yaml.safe_dump(matter, sort_keys=False, allow_unicode=True)}---",
        "",
        f"# {_as_text(source)}, in the {format} format",
        "",
        f"For {', '.join(['QuantUI', *runtimes])}.",
    ]


def _terms(licence: Licence) -> str:
    name = licence.get("license_name") or licence.get("license")
    return f"The original's licence{f', {_as_text(name)},' if name else ''} applies."


def _leaf(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at either kind of slash.


def _as_text(name: str) -> str:
    return re.sub(r"[\[|`*\\]", lambda mark: f"&#{ord(mark[0])};", html.escape(" ".join(name.split())))
