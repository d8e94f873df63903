"""An order that is still being written: what to recommend for it, and all that can be said before it starts."""

import threading
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from quantui.checkpoint.source import Source
from quantui.jobs.naming import free_name
from quantui.jobs.preflight import Limits, admit_order, prepare_order
from quantui.jobs.preview import Preview, preview
from quantui.jobs.store import Order
from quantui.planning.breakdown import Breakdown, break_down
from quantui.planning.command import quantize_command
from quantui.planning.finding import DEMO_MODEL
from quantui.planning.plan import Plan, Preparation
from quantui.planning.recommendation import PATIENCE_SECONDS, recommend
from quantui.recipe import Recipe
from quantui.runtime.reply import DEFAULT_CONTEXT

DEMO = Order(DEMO_MODEL, Recipe(effort="fast", samples=16))
DEMO_PROMPT = "Explain in two sentences why the sky is blue."
_PUBLIC_PATIENCE_SECONDS = 180  # Others are waiting.
_PREVIEWING = threading.Lock()  # Each preview is a process of half a gigabyte.


@dataclass(frozen=True)
class Draft:
    order: Order
    undecided: frozenset[str] = frozenset()
    """The recipe's fields that are left to the recommendation."""
    runtime: str | None = None
    """What will run the result, if not QuantUI on this machine."""
    context: int = DEFAULT_CONTEXT
    uploads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Review:
    order: Order
    """With nothing left undecided."""
    reason: str
    plan: Plan
    breakdown: Breakdown
    command: str


def review(draft: Draft, source: Source, limits: Limits | None = None) -> Review:
    admit_order(draft.order, draft.uploads, limits)

    @cache
    def prepared(recipe: Recipe) -> Preparation:
        return prepare_order(replace(draft.order, recipe=recipe), source, draft.context, limits)

    advice = recommend(
        draft.order.recipe,
        draft.undecided,
        lambda recipe: prepared(replace(recipe, calibration=())).plan,  # Checking a dataset asks the Hub each time.
        draft.runtime,
        _PUBLIC_PATIENCE_SECONDS if limits else PATIENCE_SECONDS,
    )
    order, chosen = replace(draft.order, recipe=advice.recipe), prepared(advice.recipe)
    command = _command(order, source, draft.uploads)
    return Review(order, advice.reason, chosen.plan, break_down(chosen, advice.recipe), command)


def preview_draft(draft: Draft, source: Source, limits: Limits | None = None) -> Preview:
    admit_order(draft.order, draft.uploads, limits)
    with _PREVIEWING:
        return preview(source.name, draft.order.recipe, source.revision, trust_remote_code=source.trust_remote_code)


def _command(order: Order, source: Source, uploads: tuple[str, ...]) -> str:
    def named(text: str) -> str:
        """An upload goes by the name that it has on the user's own disk."""
        return next((text.replace(each, Path(each).name) for each in uploads if text.startswith(each)), text)

    recipe = replace(order.recipe, calibration=tuple(map(named, order.recipe.calibration)))
    order = replace(order, report_text=order.report_text and named(order.report_text))
    usual = asdict(Order(order.model, order.recipe))
    options = {name: value for name, value in asdict(order).items() if value != usual[name]}
    # A pasted address may name a branch, which the name alone would lose.
    model = order.model.strip() if "/tree/" in order.model and source.revision else source.name
    return quantize_command(model, free_name(source.name, recipe, ()), recipe, **options)
