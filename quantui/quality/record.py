"""What a finished result stores about itself, in quantui.json."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from quantui.checkpoint.headers import read_json_object
from quantui.errors import QuantUIError
from quantui.recipe import Recipe
from quantui.scheme import Scheme

RECORD_FILE = "quantui.json"
_VERSION = 2  # Version 1 is the same without `recipe.format`.

_VERDICTS = (
    (0.02, "Practically the same as the original"),
    (0.12, "Close to the original"),
    (0.35, "Noticeably different from the original; more effort, more bits or smaller groups would help"),
    (float("inf"), "Far from the original; use more bits"),
)


@dataclass(frozen=True)
class Report:
    """How a quantized model's next-token predictions compare with its source's on one text."""

    kl: float
    """Mean KL(source || quantized), in nats per token."""
    top1: float
    """The share of positions at which both pick the same token."""
    ppl: float
    source_ppl: float
    tokens: int
    text: str
    """The scoring text's name."""

    @property
    def verdict(self) -> str:
        words = next(words for limit, words in _VERDICTS if self.kl <= limit)
        return f"{words}. It picks the same next token {self.top1:.0%} of the time."


@dataclass(frozen=True)
class Record:
    source: str
    revision: str | None
    recipe: Recipe
    scheme: Scheme
    calibration_tokens: int
    seconds: float
    size_bytes: int
    source_bytes: int
    created: float
    warnings: list[str]
    report: Report | None


def write_record(folder: Path, record: Record) -> None:
    text = json.dumps({"version": _VERSION, **asdict(record)}, indent=2, allow_nan=False)
    (folder / RECORD_FILE).write_text(text + "\n", encoding="utf-8")


def read_record(folder: Path) -> Record:
    path = Path(folder) / RECORD_FILE
    if not path.is_file():
        raise QuantUIError(f"{folder} is not a finished QuantUI result: it has no {RECORD_FILE}.")
    stored = read_json_object(path)
    if stored.pop("version", None) not in (1, _VERSION):
        raise QuantUIError(f"{path} was written by another version of QuantUI. Upgrade QuantUI to read it.")
    try:
        stored["recipe"] = Recipe(**{**stored["recipe"], "calibration": tuple(stored["recipe"]["calibration"])})
        stored["scheme"] = Scheme(**stored["scheme"])
        stored["report"] = stored["report"] and Report(**stored["report"])
        return Record(**stored)
    except (KeyError, TypeError) as error:
        raise QuantUIError(f"{path} is damaged ({error}). The weights beside it still load.") from error
