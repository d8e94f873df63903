"""Jobs: the list, and one job in full. It shows only what is on disk, so every window agrees."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.preflight import submit_again
from quantui.jobs.results import list_results
from quantui.jobs.review import DEMO_PROMPT
from quantui.jobs.store import State, cancel_job, delete_job, list_jobs
from quantui.web.parts import notice, render, script, view
from quantui.web.visitor import Visitor, visitor_of

_CHANGES: dict[str, Callable[[str, Visitor], object]] = {
    "cancel": lambda job, visitor: cancel_job(job, visitor.owner),
    "resume": lambda job, visitor: submit_again(job, visitor.owner, visitor.hub_token, visitor.limits, resume=True),
    "retry": lambda job, visitor: submit_again(job, visitor.owner, visitor.hub_token, visitor.limits, resume=False),
    "remove": lambda job, visitor: delete_job(job, visitor.owner),
}


@dataclass
class Focus:
    """What one window is looking at. The window keeps it."""

    opened: str | None = None
    confirming: str | None = None
    demo: str | None = None
    """The job that opens Chat by itself when it finishes."""


def jobs_tab() -> gr.HTML:
    """The board. Setting its `started` opens a job."""
    waiting = render("waiting", message="Reading the jobs…")
    return view(waiting, "board", [], script("jobs"), server_functions=[answer], started=None)


def answer(asked: dict[str, Any], request: gr.Request) -> dict[str, Any]:
    """What assets/scripts/jobs.js calls."""
    visitor, focus, problem = visitor_of(request), Focus(**asked["focus"]), ""
    action, job = asked["action"], str(asked["job"])
    if action != "refresh":
        focus = Focus(job, job if action == "confirm" else None, job if action == "follow" else focus.demo)
    if action in _CHANGES:
        try:
            _CHANGES[action](job, visitor)
        except QuantUIError as error:
            problem = notice(visitor.shown(str(error)))
    board = board_of(visitor, focus)
    return {"board": board, "problem": problem, "focus": asdict(focus)}


def board_of(visitor: Visitor, focus: Focus) -> str:
    everyones = list_jobs(None)
    jobs = [job for job in everyones if job.owner == visitor.owner]
    if not jobs:
        return render("no_jobs")
    job = min(jobs, key=lambda job: (job.id != focus.opened, job.state is not State.RUNNING))
    results = list_results(visitor.owner) if job.state is State.FINISHED else []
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
        confirming=job.id == focus.confirming,
        prompt=DEMO_PROMPT if is_demo else "",
        shown=visitor.shown,
    )
