"""The checks that an order passes before it joins the queue."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantui.calibration.text import read_text
from quantui.checkpoint.source import Source, inspect_source
from quantui.errors import QuantUIError
from quantui.jobs.store import LOCAL_OWNER, Job, Order, add_job
from quantui.paths import unquote
from quantui.planning.plan import Plan, plan
from quantui.units import format_size

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?\w[\w.-]*(?:/\w[\w.-]*)?(?:/tree/\w[\w.-]*)?/?", re.ASCII
)
_AT_HOME = "or run QuantUI on your own machine"


@dataclass(frozen=True)
class Limits:
    """What a visitor may ask of a public app."""

    model_bytes: int = 4_000_000_000
    """Of a source's weights, to quantize or to chat with."""
    calibration_tokens: int = 131_072
    upload_bytes: int = 10_000_000
    queue: int = 8
    """Jobs waiting or running, of all visitors."""
    own_queue: int = 2
    results: int = 5
    """Kept for each visitor."""
    context: int = 4096
    reply_tokens: int = 1024
    batch_prompts: int = 20


def admit_source(
    name: str, limits: Limits | None, revision: str | None = None, trust_remote_code: bool = False
) -> Source:
    """The model that a visitor named. Under limits it must be on the Hub, and small enough."""
    if limits is None:
        return inspect_source(name, revision, trust_remote_code=trust_remote_code)
    typed = unquote(name)
    # A folder beside the app can look like a Hub name.
    if trust_remote_code or (typed and (not _HUB_NAME.fullmatch(typed) or os.path.lexists(typed))):
        raise QuantUIError(
            "This public app takes only models from the Hub, and runs no code of theirs. Write owner/model."
        )
    source = inspect_source(typed, revision)
    if source.weight_bytes > limits.model_bytes:
        raise QuantUIError(
            f"{source.name} is {format_size(source.weight_bytes)}, and this public app takes models of up to "
            f"{format_size(limits.model_bytes)}. Choose a smaller one, {_AT_HOME}."
        )
    return source


def review(order: Order, context: int) -> Plan:
    """What the order would need, with nothing downloaded."""
    if order.report_text:
        read_text(order.report_text)
    return plan(order.model, order.recipe, context=context, device=order.device, revision=order.revision)


def submit(order: Order, context: int, uploads: Sequence[str] = (), owner: str = LOCAL_OWNER) -> Job:
    source = inspect_source(order.model, order.revision)  # A pasted address may name a branch too.
    order = replace(order, model=source.name, revision=source.revision)
    checked = review(order, context)
    if not checked.can_quantize:
        raise QuantUIError(" ".join(checked.problems))
    return add_job(order, uploads, owner)
