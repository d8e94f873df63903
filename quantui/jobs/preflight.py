"""The checks that an order passes before it joins the queue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantui.calibration.text import read_text
from quantui.checkpoint.source import inspect_source
from quantui.errors import QuantUIError
from quantui.jobs.store import LOCAL_OWNER, Job, Order, add_job
from quantui.planning.plan import Plan, plan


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
