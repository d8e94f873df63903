"""The checks that an order passes before it joins the queue."""

from collections.abc import Sequence
from dataclasses import replace

from quantui.calibration.text import read_text
from quantui.checkpoint.source import inspect_source
from quantui.errors import QuantUIError
from quantui.jobs.store import LOCAL_OWNER, Job, Order, add_job
from quantui.planning.plan import Plan, plan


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
