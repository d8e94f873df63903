"""Whether a job's texts are enough to calibrate and to score on, as far as can be said without a tokenizer."""

from collections.abc import Sequence

from quantui.calibration.sources import CheckedSource, TextSource, check_sources
from quantui.core.errors import QuantUIError

_BYTES_PER_TOKEN = 4
_LEAST_CALIBRATION_TOKENS = 50
_LEAST_SCORING_BYTES = 16


def check_texts(sources: Sequence[str], asked: int, report_text: str | None) -> list[str]:
    """Refuses texts that the job would stop on, and returns notes on the others. `asked` is 0 tokens for RTN."""
    calibration = check_sources(sources)
    scoring = check_scoring(report_text) if report_text else None
    notes = [note for each in calibration for note in each.notes]
    if calibration and not asked:
        calibration, notes = [], ["Plain rounding does not use the calibration text."]
    sizes = [each.size for each in calibration if each.size is not None]
    size = sum(sizes) if calibration and len(sizes) == len(calibration) else None
    if size is not None and size < min(_LEAST_CALIBRATION_TOKENS, asked) * _BYTES_PER_TOKEN:
        tokens = f"about {max(1, size // _BYTES_PER_TOKEN)} tokens"
        raise too_little_to_calibrate([each.source for each in calibration], tokens, notes)
    if size is not None and size < asked:
        notes.append(
            f"The calibration text holds about {size // _BYTES_PER_TOKEN:,} tokens of the {asked:,} asked for. "
            "More would give a better result."
        )
    if scoring and any(_is_same(each.source, scoring.source) for each in calibration):
        if size is not None and size <= asked:  # No token is shorter than a byte.
            raise all_seen(scoring.source.name)
        notes.append(f"{scoring.source.name} is calibration text too, so only what calibration leaves will be scored.")
    return list(dict.fromkeys(notes + (scoring.notes if scoring else [])))


def check_scoring(typed: str) -> CheckedSource:
    [checked] = check_sources([typed], "scoring")
    if checked.size is not None and checked.size < _LEAST_SCORING_BYTES:
        raise too_short_to_score(checked.source.name, checked.notes)
    return checked


def too_little_to_calibrate(sources: Sequence[TextSource], tokens: str, notes: list[str]) -> QuantUIError:
    cause = f"The calibration text is too short: {', '.join(source.name for source in sources)} gives {tokens}."
    return QuantUIError(" ".join([cause, *notes, "Give a few thousand words, or use the built-in text."]))


def too_short_to_score(name: str, notes: list[str]) -> QuantUIError:
    return QuantUIError(" ".join([f"{name} is too short to score.", *notes, "Give a text of a few thousand words."]))


def all_seen(name: str) -> QuantUIError:
    return QuantUIError(
        f"The text to score on, {name}, overlaps the calibration text, and too little of it is new. "
        "A score on what calibration saw would flatter the result. Score on other text."
    )


def _is_same(one: TextSource, other: TextSource) -> bool:
    def identity(source: TextSource) -> tuple[object, ...]:
        place = source.name if source.kind == "hub" else source.path.resolve()
        return place, source.config, source.split, source.column, source.file

    return identity(one) == identity(other)
