"""Runs the app's comparisons in the background, one at a time, each in a child process."""

import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quantui.core import pictures
from quantui.core.child import Child
from quantui.core.errors import QuantUIError, refuse_tokens, require_choice
from quantui.core.paths import home
from quantui.core.progress import Progress
from quantui.core.units import format_duration
from quantui.evaluation.compared import TIMING, Compared
from quantui.evaluation.entrants import MAX_MODELS, Entrant, Settings, entrants_of, require_models
from quantui.evaluation.marking import DEFAULT_MATCH, MARKERS
from quantui.evaluation.task import MAX_ROWS, Task, read_task
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.comparing import as_listed, located, original_of
from quantui.jobs.comparison_store import SavedComparison, delete_comparison, save_comparison, saved_comparisons
from quantui.jobs.preflight import admit_files, admit_source, admit_uploads
from quantui.jobs.results import find_result
from quantui.jobs.sharing import CpuSharing, Stopped
from quantui.jobs.store import State, list_jobs
from quantui.results.record import Record
from quantui.sources.hub import using_token
from quantui.sources.source import Source, inspect_source

_POLL_SECONDS = 0.1
_PUBLIC_KEPT = 200
"""Of all visitors, since they are held in memory."""
_MEMORY_REMEDY = "Close other programs, or unload the chat models."
_CROWDED = "Other work was using the CPU, so a speed may be lower than the model's own."
_DONE = "done"


@dataclass(frozen=True, kw_only=True)
class Asked:
    models: tuple[str, ...]
    """Listed names, Hub names and, unless the app is public, paths."""
    source: str = ""
    uploads: tuple[str, ...] = ()
    """The task's table, and the pictures that it names."""
    match: str = DEFAULT_MATCH
    settings: Settings = field(default_factory=Settings)

    @property
    def tables(self) -> list[str]:
        return [file for file in self.uploads if Path(file).suffix.lower() not in pictures.SUFFIXES]


@dataclass
class _Run:
    comparison: SavedComparison
    caller: Caller
    progress: Progress | None = None
    saved: bool = False
    stop: threading.Event = field(default_factory=threading.Event)


class Comparisons:
    def __init__(self, cpu: CpuSharing) -> None:
        self._cpu, self._lock = cpu, threading.RLock()
        self._runs: dict[str, _Run] = {}
        """Those that are under way, and those that have no file."""

    def of(self, caller: Caller) -> list[SavedComparison]:
        """Newest first."""
        with self._lock:
            if caller.limits:
                self._expire(caller.limits)
            known = {each.id: each for each in ([] if caller.public else saved_comparisons())}
            known |= {run.comparison.id: run.comparison for run in self._runs_of(caller)}
        return sorted(known.values(), key=lambda each: each.created, reverse=True)

    def progress(self, comparison: SavedComparison) -> Progress | None:
        return run.progress if (run := self._runs.get(comparison.id)) else None

    def start(self, asked: Asked, caller: Caller) -> SavedComparison:
        asked = _admitted(asked, caller.limits)
        task = Path(asked.tables[0]).name if asked.tables else ""
        run = _Run(SavedComparison(models=asked.models, task=task), caller)
        with self._lock:
            if any(each.comparison.active for each in self._runs_of(caller)):
                raise QuantUIError("A comparison of yours is under way. Wait for it, or cancel it.")
            if caller.limits and sum(each.comparison.active for each in self._runs.values()) >= caller.limits.queue:
                raise QuantUIError("The queue of comparisons is full. Try again in a few minutes.")
            for refused in (each for each in self._runs_of(caller) if not each.comparison.found):
                del self._runs[refused.comparison.id]
            if caller.limits and len(self._runs_of(caller)) >= caller.limits.results:
                raise QuantUIError(f"You may keep {caller.limits.results} comparisons here. Delete one first.")
            self._runs[run.comparison.id] = run
        threading.Thread(target=self._in_background, args=(run, asked), daemon=True).start()
        return run.comparison

    def cancel(self, id: str, caller: Caller) -> None:
        """The figures so far stay."""
        for run in self._runs_of(caller):
            if run.comparison.id == id:
                run.stop.set()

    def delete(self, id: str, caller: Caller) -> None:
        with self._lock:
            for comparison in (each for each in self.of(caller) if each.id == id):
                if comparison.active:
                    raise QuantUIError("That comparison is under way. Cancel it first.")
                delete_comparison(comparison)
                self._runs.pop(id, None)

    def _runs_of(self, caller: Caller) -> list[_Run]:
        return [run for run in list(self._runs.values()) if run.caller.owner == caller.owner]

    def _expire(self, limits: Limits) -> None:
        ended = [run.comparison for run in self._runs.values() if not run.comparison.active]
        for later, each in enumerate(reversed(ended)):
            if later >= _PUBLIC_KEPT or time.time() - each.created > limits.keep_seconds:
                del self._runs[each.id]

    def _in_background(self, run: _Run, asked: Asked) -> None:
        state, error = State.FAILED, ""
        try:
            with self._cpu.untimed.hold(run.stop):
                self._update(run, state=State.RUNNING)
                with (
                    tempfile.TemporaryDirectory(dir=home()) as scratch,  # A child that is killed cannot tidy up.
                    Child(_compare, asked, run.caller, Path(scratch), memory_remedy=_MEMORY_REMEDY) as child,
                ):
                    self._follow(run, child)
            state = State.FINISHED
        except Stopped:
            state = State.CANCELLED
        except QuantUIError as failure:
            error = str(failure)
        except OSError as failure:
            error = f"It could not go on ({failure.strerror}). Free some disk space or memory."
        finally:
            with self._lock:
                self._update(run, state=state, error=run.caller.shown(error))
                if run.saved:
                    del self._runs[run.comparison.id]

    def _follow(self, run: _Run, child: Child) -> None:
        started, limits, crowded = time.monotonic(), run.caller.limits, False
        while (message := child.receive(_POLL_SECONDS)) != _DONE:
            if run.stop.is_set():
                raise Stopped
            if limits and time.monotonic() - started > limits.job_seconds:
                allowed = format_duration(limits.job_seconds)
                raise QuantUIError(f"This public app allows a comparison {allowed}. Choose fewer rows or models.")
            if isinstance(message, Compared):
                found = replace(message, warnings=(*message.warnings, *[_CROWDED] * crowded))
                self._update(run, found=_as_shown(found, run.caller))
            else:
                run.progress = message or run.progress
            if run.progress and run.progress.stage == TIMING:
                crowded |= self._cpu.timed.busy or any(job.state is State.RUNNING for job in list_jobs(None))

    def _update(self, run: _Run, **changes: Any) -> None:
        run.comparison = comparison = replace(run.comparison, **changes)
        if comparison.found and not run.caller.public:
            try:
                save_comparison(comparison)
                run.saved = True
            except OSError as error:
                unsaved = f"It could not be saved ({error.strerror}), so it lasts only until the app stops."
                run.comparison, run.saved = replace(comparison, error=changes.get("error") or unsaved), False


def _admitted(asked: Asked, limits: Limits | None) -> Asked:
    require_models(len(asked.models), limits.compared_models if limits else MAX_MODELS)
    refuse_tokens("A model's name", *asked.models, asked.source)
    require_choice("way of marking", asked.match, MARKERS)
    admit_uploads(asked.uploads, None)
    if asked.uploads and len(asked.tables) != 1:
        raise QuantUIError("A task is one table, with any pictures that it names. Upload just one table.")
    if limits is None:
        return asked
    if asked.settings.max_tokens > limits.reply_tokens:
        raise QuantUIError(
            f"This public app writes replies of up to {limits.reply_tokens:,} tokens. Lower Longest reply."
        )
    return replace(asked, settings=replace(asked.settings, context=limits.context))


def _as_shown(found: Compared, caller: Caller) -> Compared:
    shown = caller.shown
    original, *models = (
        replace(each, model=shown(each.model), error=each.error and shown(each.error)) for each in found.everyone
    )
    return replace(found, original=original, models=tuple(models), warnings=tuple(map(shown, found.warnings)))


def _compare(connection: Connection, asked: Asked, caller: Caller, scratch: Path) -> None:
    with using_token(caller.hub_token):
        task = _task(asked, caller.limits)
        named = [each for model in asked.models for each in _sources(model, caller)]
        require_models(len(named), caller.limits.compared_models if caller.limits else MAX_MODELS)
        entrants = entrants_of(named)
        original = _original(asked, entrants, caller)
        from quantui.evaluation.compare import Contest  # It brings in torch, which only the child may do.

        Contest(entrants, original, task, asked.settings, connection.send).run(connection.send, scratch)
    connection.send(_DONE)


def _task(asked: Asked, limits: Limits | None) -> Task | None:
    if not asked.tables:
        return None
    admit_files(asked.tables, asked.tables, limits)
    uploads = {Path(file).name: Path(file) for file in asked.uploads if file not in asked.tables}
    return read_task(Path(asked.tables[0]), asked.match, uploads=uploads, most=limits.task_rows if limits else MAX_ROWS)


def _sources(model: str, caller: Caller) -> Sequence[tuple[str, Source]]:
    if result := find_result(model, caller.owner):
        return [(each.name, inspect_source(each.path)) for each in result.models]
    if caller.limits:
        return [(model, admit_source(model, caller.limits))]
    return [(name, inspect_source(place)) for name, place in located(model)]


def _original(asked: Asked, entrants: Sequence[Entrant], caller: Caller) -> Source:
    """Another tool's checkpoint may have been given its original in the Models tab."""
    listed = (find_result(model, caller.owner) for model in asked.models)
    origins = (*(each.record for each in entrants), *(each.origin for each in listed if each))
    origin = next((each for each in origins if each and each.source), None)
    if caller.limits:
        if not (typed := asked.source or (origin.source if origin else "")):
            raise QuantUIError("The original of these models is not known. Fill in Their original.")
        if origin is None or origin.source != typed:
            return admit_source(typed, caller.limits)
        base = origin.base if isinstance(origin, Record) else None
        return admit_source(typed, caller.limits, origin.revision, base=base)
    if origin and not asked.source and not any(each.record for each in entrants):
        return inspect_source(origin.source, origin.revision)
    return original_of(entrants, as_listed(asked.source) if asked.source else None, trust_remote_code=False)
