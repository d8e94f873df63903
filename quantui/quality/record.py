"""What a finished result stores about itself, in quantui.json."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from quantui.checkpoint.headers import read_json_object
from quantui.errors import QuantUIError
from quantui.recipe import Recipe
from quantui.scheme import Scheme

RECORD_FILE = "quantui.json"
BUILT_IN_TEXT = "built-in held-out text"
# Version 2 added `recipe.format`.
# Version 3 added `recipe.tensor_parallel`, `report.layers`, `report.passages` and `transformers_loads`.
_VERSION = 3
_Stored = TypeVar("_Stored")

GRADES = (
    (0.02, "Practically the same as the original", ""),
    (0.12, "Close to the original", ""),
    (0.35, "Noticeably different from the original", "; more effort, more bits or smaller groups would help"),
    (float("inf"), "Far from the original", "; use more bits"),
)
"""The largest KL of each grade, its words and its advice."""


@dataclass(frozen=True)
class LayerError:
    """Of one block's output, as a mean over tokens."""

    own: float
    """Given the original's input, as a share of what the block adds."""
    accumulated: float
    """Given the quantized blocks before it, as a share of the whole output."""


@dataclass(frozen=True)
class Passage:
    """A place in the scoring text, and each model's likeliest next token there."""

    before: str
    after: str
    kl: float
    source_choice: str
    source_chance: float
    choice: str
    chance: float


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
    layers: tuple[LayerError, ...] = ()
    """Empty if a backend ran the model, or its blocks are not the source's."""
    passages: tuple[Passage, ...] = ()
    """Where KL is largest, worst first."""

    @property
    def grade(self) -> int:
        """An index into `GRADES`."""
        return sum(self.kl > limit for limit, _, _ in GRADES)

    @property
    def verdict(self) -> str:
        _, words, advice = GRADES[self.grade]
        return f"{words}{advice}. It picks the same next token {self.top1:.0%} of the time."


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
    transformers_loads: bool = True
    """It depends on the family, which a card written later cannot tell without a survey."""


def record_text(record: Record) -> str:
    return json.dumps({"version": _VERSION, **asdict(record)}, indent=2, allow_nan=False) + "\n"


def write_record(folder: Path, record: Record) -> None:
    draft = folder / f".{RECORD_FILE}.new"
    draft.write_text(record_text(record), encoding="utf-8")
    draft.replace(folder / RECORD_FILE)


def read_record(folder: Path) -> Record:
    path = Path(folder) / RECORD_FILE
    if not path.is_file():
        raise QuantUIError(f"{folder} is not a finished QuantUI result: it has no {RECORD_FILE}.")
    stored = read_json_object(path)
    if stored.pop("version", None) not in range(1, _VERSION + 1):
        raise QuantUIError(f"{path} was written by another version of QuantUI. Upgrade QuantUI to read it.")
    try:
        stored["recipe"] = Recipe(**{**stored["recipe"], "calibration": tuple(stored["recipe"]["calibration"])})
        stored["scheme"] = checked(Scheme, stored["scheme"])
        stored["report"] = stored["report"] and stored_report(stored["report"])
        return checked(Record, stored)
    except (KeyError, TypeError) as error:
        raise QuantUIError(f"{path} is damaged ({error}). The weights beside it still load.") from error


def stored_report(stored: dict[str, Any]) -> Report:
    fields = {"layers": (), "passages": (), **stored}
    fields["layers"] = tuple(checked(LayerError, layer) for layer in fields["layers"])
    fields["passages"] = tuple(checked(Passage, passage) for passage in fields["passages"])
    return checked(Report, fields)


def checked(kind: type[_Stored], stored: dict[str, Any]) -> _Stored:
    """Raises TypeError for a plain value of the wrong type, so that one damaged file cannot break a whole listing."""
    made = kind(**stored)
    for name, wanted in kind.__annotations__.items():
        value = getattr(made, name)
        if wanted in (int, float):
            fits = isinstance(value, int | float) and 0 <= value < math.inf
        else:
            fits = wanted is not str or isinstance(value, str)
        if not fits:
            raise TypeError(f"{name} cannot be {value!r:.40}")
    return made
