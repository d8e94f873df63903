"""Jobs: the list, and one job in full. It shows only what is on disk, so every window agrees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.preflight import submit_again
from quantui.jobs.results import list_results
from quantui.jobs.review import DEMO_PROMPT
from quantui.jobs.store import State, cancel_job, delete_job, list_jobs
from quantui.web.parts import notice, on, render, view
from quantui.web.visitor import Visitor, visitor_of

_FOLLOW_DEMO = 'watch("value", () => element.querySelector("[data-prompt]")?.click());'


@dataclass
class Focus:
    """What one window is looking at."""

    opened: str | None = None
    confirming: str | None = None
    demo: str | None = None
    """The job that opens Chat by itself when it finishes."""


class JobsTab:
    def __init__(self, tab: gr.Tab, other_tabs: list[gr.Tab]) -> None:
        self.focus = gr.State(Focus())
        message = view(elem_id="jobs-notice")
        actions: dict[str, Callable[[str, Visitor, Focus], Any]] = {
            "open": lambda job, _, focus: None,
            "confirm": lambda job, _, focus: setattr(focus, "confirming", job),
            "cancel": lambda job, visitor, _: cancel_job(job, visitor.owner),
            "resume": lambda job, visitor, _: submit_again(job, visitor.owner, visitor.hub_token, visitor.limits, True),
            "retry": lambda job, visitor, _: submit_again(job, visitor.owner, visitor.hub_token, visitor.limits, False),
            "remove": lambda job, visitor, _: delete_job(job, visitor.owner),
        }
        board = view(render("waiting", message="Reading the jobs…"), "board", list(actions), _FOLLOW_DEMO)
        timer = gr.Timer(1, active=False)

        on(tab.select, lambda: (gr.Timer(active=True), ""), outputs=[timer, message])
        on([other.select for other in other_tabs], lambda: gr.Timer(active=False), outputs=timer)
        on([tab.select, timer.tick], _refresh, self.focus, board, trigger_mode="always_last")
        for name, action in actions.items():
            on(getattr(board, name), _handler(action), self.focus, [board, message], trigger_mode="always_last")


def _handler(action: Callable[[str, Visitor, Focus], Any]) -> Callable[..., tuple[str, str]]:
    def handle(focus: Focus, request: gr.Request, event: gr.EventData) -> tuple[str, str]:
        visitor, message = visitor_of(request), ""
        focus.opened, focus.confirming = event.value, None
        try:
            action(event.value, visitor, focus)
        except QuantUIError as error:
            message = notice(visitor.shown(str(error)))
        return board_of(visitor, focus), message

    return handle


def _refresh(focus: Focus, request: gr.Request) -> str:
    return board_of(visitor_of(request), focus)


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
