"""Jobs: the list, and one job in full. It shows only what is on disk, so every window agrees."""

from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.jobs.caller import Caller
from quantui.jobs.preflight import submit_again
from quantui.jobs.results import list_results
from quantui.jobs.review import DEMO_PROMPT
from quantui.jobs.store import State, cancel_job, delete_job, list_jobs
from quantui.planning.search_options import parse_percentage
from quantui.web.parts import notice, render, script, view
from quantui.web.visitor import caller_of

_QUESTIONS = ("ask-remove", "ask-retry", "ask-change")


@dataclass
class BoardState:
    """What one window is looking at. The window keeps it."""

    opened: str | None = None
    question: str | None = None
    """What is being asked about the opened job, before something of it is destroyed."""
    demo: str | None = None
    """The job that opens Chat by itself when it finishes."""


def jobs_tab() -> gr.HTML:
    """The board. Setting its `started` opens a job."""
    waiting = render("waiting", message="Reading the jobs…")
    return view(waiting, "board", [], script("jobs"), server_functions=[answer], started=None)


def answer(asked: dict[str, Any], request: gr.Request) -> dict[str, Any]:
    """What assets/scripts/jobs.js calls."""
    caller, focus, problem = caller_of(request), BoardState(**asked["focus"]), ""
    action, job = asked["action"], str(asked["job"])
    if action != "refresh":
        focus = BoardState(job, action if action in _QUESTIONS else None, job if action == "follow" else focus.demo)
    try:
        _change(action, job, asked.get("fields") or {}, caller)
    except QuantUIError as error:
        problem = notice(caller.shown(str(error)))
    return {"board": board_of(caller, focus), "problem": problem, "focus": asdict(focus)}


def _change(action: str, job: str, fields: dict[str, str], caller: Caller) -> None:
    if action == "cancel":
        cancel_job(job, caller.owner)
    elif action == "remove":
        delete_job(job, caller.owner)
    elif action in ("resume", "retry"):
        resources: dict[str, Any] = {"device": "cpu"} if "cpu" in fields else {}
        if "max_memory" in fields:
            resources["max_memory"] = unquote(fields["max_memory"]) or None
        if "keep_percent" in fields:
            resources["keep_score"] = parse_percentage(fields["keep_percent"])
        submit_again(job, caller, action == "resume", **resources)


def board_of(caller: Caller, focus: BoardState) -> str:
    everyones = list_jobs(None)
    jobs = [job for job in everyones if job.owner == caller.owner]
    if not jobs:
        return render("no_jobs")
    job = min(jobs, key=lambda job: (job.id != focus.opened, job.state is not State.RUNNING))
    results = list_results(caller.owner) if job.state is State.FINISHED else []
    result = next((each for each in results if each.folder.resolve() == job.output.resolve()), None)
    is_demo = job.id == focus.demo
    if is_demo and result:
        focus.demo = None
    return render(
        "jobs",
        jobs=jobs,
        job=job,
        result=result,
        ahead=sum(other.active and other.created < job.created for other in everyones),
        question=focus.question if job.id == focus.opened else None,
        public=caller.public,
        prompt=DEMO_PROMPT if is_demo else "",
        shown=caller.shown,
    )
