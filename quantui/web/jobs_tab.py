"""Jobs: the list, and one job in full. It shows only what is on disk, so every window agrees."""

import gradio as gr

from quantui.jobs.results import find_result
from quantui.jobs.store import State, cancel_job, list_jobs
from quantui.web.parts import on, render, view


class JobsTab:
    def __init__(self, tab: gr.Tab, other_tabs: list[gr.Tab]) -> None:
        self.opened = gr.State()
        """The id of the job shown in full."""
        self.board = view(render("waiting", message="Reading the jobs…"), "board")
        timer = gr.Timer(1, active=False)

        on(tab.select, lambda: gr.Timer(active=True), outputs=timer)
        on([other.select for other in other_tabs], lambda: gr.Timer(active=False), outputs=timer)
        on([tab.select, timer.tick, self.opened.change], _board, self.opened, self.board, trigger_mode="always_last")
        on(self.board.open, _open, outputs=self.opened)
        on(self.board.cancel, _cancel, self.opened, self.board)


def _board(opened: str | None) -> str:
    jobs = list_jobs()
    if not jobs:
        return render("empty", title="No jobs yet", text="A job goes on in the background, even with this page closed.")
    job = min(jobs, key=lambda job: (job.id != opened, job.state is not State.RUNNING))
    return render("jobs", jobs=jobs, job=job, result=find_result(job.name) if job.state is State.FINISHED else None)


def _open(event: gr.EventData) -> str:
    return event.value


def _cancel(opened: str | None, event: gr.EventData) -> str:
    cancel_job(event.value)
    return _board(opened)
