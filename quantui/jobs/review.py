"""A job spec that is still being written: what to recommend for it, and all that can be said before it starts."""

import threading
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from quantui.core.paths import unquote
from quantui.engine.reply import DEFAULT_CONTEXT
from quantui.jobs.caller import Limits
from quantui.jobs.naming import free_name
from quantui.jobs.preflight import admit_spec, prepare_spec
from quantui.jobs.preview import Preview, preview
from quantui.jobs.store import with_moved_files
from quantui.methods.recipe import Recipe
from quantui.planning.breakdown import Breakdown, break_down
from quantui.planning.command import quantize_command
from quantui.planning.job_spec import JobSpec
from quantui.planning.plan import Plan, Preparation
from quantui.planning.recommendation import PATIENCE_SECONDS, recommend
from quantui.planning.suggestions import DEMO_MODEL
from quantui.sources.source import Source

DEMO = JobSpec(DEMO_MODEL, Recipe(effort="fast", samples=16))
DEMO_PROMPT = "Explain in two sentences why the sky is blue."
_PUBLIC_PATIENCE_SECONDS = 180  # Others are waiting.
_PREVIEWING = threading.Lock()  # Each preview is a process of half a gigabyte.


@dataclass(frozen=True)
class Draft:
    spec: JobSpec
    undecided: frozenset[str] = frozenset()
    """The recipe's fields that are left to the recommendation."""
    runtime: str | None = None
    """What will run the result, if not QuantUI on this machine."""
    context: int = DEFAULT_CONTEXT
    uploads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Review:
    spec: JobSpec
    """With nothing left undecided."""
    reason: str
    plan: Plan
    breakdown: Breakdown
    command: str
    upload_names: list[str]
    """What the command calls the uploads: the app's own copies or, in a public app, files for the user to supply."""


def review(draft: Draft, source: Source, limits: Limits | None = None) -> Review:
    admit_spec(draft.spec, draft.uploads, limits)

    @cache
    def prepared(spec: JobSpec) -> Preparation:
        return prepare_spec(spec, source, draft.context, limits)

    def plan_without_texts(recipe: Recipe) -> Plan:
        """Checking a text reads it, or asks the Hub, each time."""
        return prepared(replace(draft.spec, recipe=replace(recipe, calibration=()), report_text=None)).plan

    advice = recommend(
        draft.spec.recipe,
        draft.undecided,
        plan_without_texts,
        draft.runtime,
        _PUBLIC_PATIENCE_SECONDS if limits else PATIENCE_SECONDS,
    )
    chosen = prepared(spec := replace(draft.spec, recipe=advice.recipe))
    names = _plain_names(draft.uploads) if limits else {upload: upload for upload in draft.uploads}
    command = _command(with_moved_files(spec, names), source)
    return Review(spec, advice.reason, chosen.plan, break_down(chosen, advice.recipe), command, [*names.values()])


def preview_draft(draft: Draft, source: Source, limits: Limits | None = None) -> Preview:
    admit_spec(draft.spec, draft.uploads, limits)
    with _PREVIEWING:
        return preview(source.name, draft.spec.recipe, source.revision, trust_remote_code=source.trust_remote_code)


def _plain_names(uploads: tuple[str, ...]) -> dict[str, str]:
    """All different, and with no first letter that a command would read as a quote, a home folder or an option."""
    names = {upload: Path(upload).name for upload in uploads}
    if len({name.casefold() for name in names.values()}) < len(names):
        names = {upload: f"{number}-{name}" for number, (upload, name) in enumerate(names.items(), 1)}
    return {upload: name if name[0].isalnum() else f"./{name}" for upload, name in names.items()}


def _command(spec: JobSpec, source: Source) -> str:
    usual = asdict(JobSpec(spec.model, spec.recipe))
    options = {name: value for name, value in asdict(spec).items() if value != usual[name]}
    # A pasted address may name a branch, which the name alone would lose.
    typed = unquote(str(spec.model))
    model = typed if "/tree/" in typed and source.revision else source.name
    return quantize_command(model, free_name(source.name, spec.recipe, (), len(spec.recipes)), spec.recipe, **options)
