"""The checks that a job spec passes before it joins the queue, a public app's limits among them."""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantui.calibration.folders import PUBLIC_SUFFIXES
from quantui.calibration.sources import parse_source
from quantui.calibration.workbook import require_unpacks_within
from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.core.units import format_duration, format_size, parse_size
from quantui.distributed.options import check_ray
from quantui.engine.reply import DEFAULT_CONTEXT
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.owners import LOCAL_OWNER, owners, remove_if_empty
from quantui.jobs.results import delete_result, list_missing, list_results
from quantui.jobs.search_tasks import task_shape
from quantui.jobs.store import Job, State, add_job, delete_job, list_jobs, requeue_job
from quantui.planning.job_spec import JobSpec
from quantui.planning.plan import Plan, Preparation, prepare
from quantui.planning.search_plan import prepare_search
from quantui.sources.hub import using_token
from quantui.sources.names import split_gguf_choice
from quantui.sources.source import Source, inspect_source

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?\w[\w.-]*(?:/\w[\w.-]*)?(?:/(?:tree|blob|resolve)/\w[\w.-]*)?/?",
    re.ASCII,
)
_AT_HOME = "or run QuantUI on your own machine"
_CHOSEN_HERE = "This public app chooses where and how a job runs. Leave those settings as they are."
_LEFT_TO_VISITORS = ("more_sizes", "base", "task", "keep_score", "among", "match", "max_tokens", "reasoning")
_ADMITTING = threading.Lock()


def admit_source(
    name: str,
    limits: Limits | None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base: str | None = None,
) -> Source:
    """The model that a visitor named. Under limits it must be on the Hub, and small enough."""
    if limits is None:
        return inspect_source(name, revision, trust_remote_code=trust_remote_code, base=base)
    typed, base = unquote(name), base and unquote(base)
    if trust_remote_code or not all(map(_is_hub_name, filter(None, (typed, base)))):
        raise QuantUIError(
            "This public app takes only models from the Hub, and runs no code of theirs. Write owner/model."
        )
    source = inspect_source(typed, revision, base=base)
    if source.weight_bytes > limits.model_bytes:
        raise QuantUIError(
            f"{source.name} is {format_size(source.weight_bytes)}, and this public app takes models of up to "
            f"{format_size(limits.model_bytes)}. Choose a smaller one, {_AT_HOME}."
        )
    return source


def _is_hub_name(typed: str) -> bool:
    """A folder beside the app can look like one."""
    repo, choice = split_gguf_choice(typed)
    return bool(_HUB_NAME.fullmatch(repo)) and not (os.path.lexists(typed) or (choice and os.path.lexists(repo)))


def admit_files(sources: Sequence[str], uploads: Sequence[str], limits: Limits | None) -> None:
    """Under limits, text comes only from uploads. A Hub dataset's card can name any file or address as its data."""
    if limits is None:
        return
    for source in sources:
        file = parse_source(source).name if source.startswith(tuple(uploads)) else source
        if file not in uploads or Path(file).suffix.lower() not in PUBLIC_SUFFIXES:
            raise QuantUIError(f"This public app reads only uploads. Upload a {', '.join(PUBLIC_SUFFIXES)} file.")
        require_unpacks_within(Path(file), limits.upload_bytes)


def admit_uploads(uploads: Sequence[str], limits: Limits | None) -> None:
    for upload in map(Path, uploads):
        if not upload.is_file():  # A window that was left open may list one for longer than the app keeps it.
            raise QuantUIError(f"The app no longer has {upload.name}. Remove it from the list, and upload it again.")
    admit_files(uploads, uploads, limits)


def admit_spec(spec: JobSpec, uploads: Sequence[str], limits: Limits | None) -> None:
    """Reads no file that the spec may not name."""
    recipe = spec.recipe
    admit_files([*recipe.calibration, *filter(None, [spec.report_text, spec.task])], uploads, limits)
    if limits:
        if spec.task is not None and spec.task not in uploads:  # Unlike a text's, its path takes no settings.
            raise QuantUIError("This public app reads only uploads. Upload the task.")
        usual = JobSpec(spec.model, recipe, report_text=spec.report_text, revision=spec.revision)
        if spec != replace(usual, **{name: getattr(spec, name) for name in _LEFT_TO_VISITORS}):
            raise QuantUIError(_CHOSEN_HERE)
        if spec.max_tokens > limits.reply_tokens:
            raise QuantUIError(f"A reply here has at most {limits.reply_tokens:,} tokens. Ask for fewer, {_AT_HOME}.")
        if recipe.samples * recipe.length > limits.calibration_tokens:
            raise QuantUIError(
                f"This public app calibrates on at most {limits.calibration_tokens:,} tokens. "
                f"Use fewer or shorter samples, {_AT_HOME}."
            )


def prepare_spec(
    spec: JobSpec, source: Source, context: int, limits: Limits | None = None, uploads: Sequence[str] = ()
) -> Preparation:
    """What the spec would need, with nothing downloaded."""
    spec = _pinned(spec, source)
    prepared = (
        prepare_search(spec, task_shape(spec, spec.task in uploads, limits), context)
        if spec.task
        else prepare(spec, context)
    )
    return replace(prepared, plan=_held_to(prepared.plan, limits)) if limits else prepared


def _pinned(spec: JobSpec, source: Source) -> JobSpec:
    """A pasted address may name a branch too."""
    return replace(spec, model=source.name, revision=source.revision, base=source.given_base)


def _held_to(plan: Plan, limits: Limits) -> Plan:
    if plan.seconds <= limits.job_seconds:
        return plan
    takes = "could take up to" if plan.search else "would take about"
    less = "shorter replies, fewer sizes to try" if plan.search else "fewer samples"
    problem = (
        f"It {takes} {format_duration(plan.seconds)}, and this public app allows a job "
        f"{format_duration(limits.job_seconds)}. Choose less effort, {less} or a smaller model, {_AT_HOME}."
    )
    return replace(plan, can_quantize=False, fits=False, problems=[*plan.problems, problem])


def submit(spec: JobSpec, caller: Caller, context: int = DEFAULT_CONTEXT, uploads: Sequence[str] = ()) -> Job:
    admit_spec(spec, uploads, caller.limits)
    with using_token(caller.hub_token):
        source = admit_source(str(spec.model), caller.limits, spec.revision, spec.trust_remote_code, spec.base)
        plan = prepare_spec(spec, source, context, caller.limits, uploads).plan
    if not plan.can_quantize:
        raise QuantUIError(" ".join(plan.problems))
    spec = replace(_pinned(spec, source), ray=spec.ray and check_ray(spec.ray))
    with _ADMITTING:
        _require_room(caller, kept=1)
        return add_job(spec, uploads, caller.owner, caller.hub_token)


def submit_again(job_id: str, caller: Caller, resume: bool, **resources: Any) -> Job:
    """`resources` are as `requeue_job` takes them."""
    if caller.public and resources.keys() - {"keep_score"}:
        raise QuantUIError(_CHOSEN_HERE)
    if (limit := resources.get("max_memory")) is not None:
        parse_size(limit)
    with _ADMITTING:
        _require_room(caller, kept=0)
        return requeue_job(job_id, caller.owner, caller.hub_token, resume=resume, **resources)


def _require_room(caller: Caller, kept: int) -> None:
    """`kept` is how many more results the owner would come to have."""
    owner, limits = caller.owner, caller.limits
    if limits is None:
        return
    _expire(limits)
    active = [job for job in list_jobs(None) if job.active]
    if sum(job.owner == owner for job in active) >= limits.own_queue:
        raise QuantUIError(f"You may have {limits.own_queue} jobs at a time here. Wait for one to end, or cancel it.")
    if len(active) >= limits.queue:
        raise QuantUIError(f"The queue is full, with {len(active)} jobs. Try again in a few minutes, {_AT_HOME}.")
    # A job that stopped early holds disk space too.
    unfinished = [job for job in list_jobs(owner) if job.state is not State.FINISHED]
    if len(list_results(owner)) + len(unfinished) + kept > limits.results:
        raise QuantUIError(f"You may keep {limits.results} models and unfinished jobs here. Delete one first.")


def _expire(limits: Limits) -> None:
    """Visitors don't come back to tidy up."""
    for job in list_jobs(None):
        if job.owner != LOCAL_OWNER and not job.active and time.time() - job.created > limits.keep_seconds:
            with suppress(QuantUIError):
                delete_result(job.name, job.owner)
            with suppress(QuantUIError):
                delete_job(job.id, job.owner)
    for result in list_results(None):  # Those that were added or converted have no job.
        if result.owner != LOCAL_OWNER and time.time() - result.created > limits.keep_seconds:
            with suppress(QuantUIError):
                delete_result(result.name, result.owner)
    for visitor in set(owners()) - {LOCAL_OWNER}:
        with_jobs = {job.name for job in list_jobs(visitor)}
        for missing in list_missing(visitor):
            if missing.name not in with_jobs and time.time() - missing.listing.added > limits.keep_seconds:
                with suppress(QuantUIError):
                    delete_result(missing.name, visitor)
    for visitor in set(owners()) - {LOCAL_OWNER, *(job.owner for job in list_jobs(None))}:
        remove_if_empty(visitor)
