"""What is to be compared, and how. Free of torch, so that front ends refuse early."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from quantui.backends.registry import BACKEND_NAMES
from quantui.core.errors import QuantUIError, require_choice, require_range
from quantui.engine.reply import DEFAULT_MAX_TOKENS, MAX_CONTEXT
from quantui.engine.request import request_of
from quantui.evaluation.compared import ORIGINAL
from quantui.hardware.cpu import choose_threads
from quantui.methods.recipe import MAX_LENGTH, MAX_SAMPLES
from quantui.results.record import RECORD_FILE, Record, read_record
from quantui.sources.lineage import fetch_if_there
from quantui.sources.source import Source

MAX_MODELS = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Making one checks it."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    reasoning: bool | str | None = None
    chat_template: str | None = None
    """Its text, for every model."""
    context: int = MAX_CONTEXT
    """The most that a row's prompt and reply may total."""
    text: str | Path | None = None
    windows: int = 16
    length: int = 512
    lm_eval: tuple[str, ...] = ()
    lm_eval_limit: int | None = None
    backend: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        require_range("maximum number of tokens", self.max_tokens, 1, MAX_CONTEXT)
        request_of("", reasoning=self.reasoning)
        require_range("number of windows", self.windows, 1, MAX_SAMPLES)
        require_range("window length", self.length, 2, MAX_LENGTH)
        require_choice("backend", self.backend, BACKEND_NAMES)
        choose_threads(self.threads)
        if self.lm_eval_limit is not None:
            require_range("limit on lm-eval's documents", self.lm_eval_limit, 1, 10**9)
            if not self.lm_eval:
                raise QuantUIError("--lm-eval-limit is for lm-eval's tasks. Name one with --lm-eval, or leave it out.")
        if self.lm_eval and not find_spec("lm_eval"):
            raise QuantUIError(
                "Standard tasks run through lm-eval, which is not installed. Add it with "
                "`pip install 'quantui-app[eval]'`, or in a checkout with `.venv/bin/pip install lm-eval`."
            )


@dataclass(frozen=True)
class Entrant:
    name: str
    source: Source
    record: Record | None


def entrants_of(given: Sequence[tuple[str, Source]]) -> list[Entrant]:
    """From each model and what it was called. A path gives way to its last part, if that tells it from the rest."""
    short = [PurePosixPath(typed.replace("\\", "/")).name or source.folder.name for typed, source in given]
    entrants, seen = [], Counter([ORIGINAL])
    for (typed, source), last in zip(given, short, strict=True):
        name = last if short.count(last) == 1 else typed
        seen[name] += 1
        entrants.append(Entrant(name if seen[name] == 1 else f"{name} ({seen[name]})", source, _record(source)))
    return entrants


def require_models(count: int, most: int = MAX_MODELS) -> None:
    if not count:
        raise QuantUIError("No model is chosen. Name at least one to set beside its original.")
    if count > most:
        raise QuantUIError(f"{count:,} models are more than the {most} that one comparison takes. Choose fewer.")


def _record(source: Source) -> Record | None:
    fetch_if_there(source, RECORD_FILE)
    try:
        return read_record(source.folder).of_file(source.gguf)
    except QuantUIError:  # It is then scored as another tool's checkpoint is.
        return None
