"""The five tabs, and the ways from one to another."""

import gradio as gr

from quantui.jobs.chat import ChatRoom
from quantui.jobs.preflight import Limits
from quantui.paths import bundled
from quantui.web.chat_tab import ChatTab
from quantui.web.hardware_tab import hardware_tab
from quantui.web.jobs_tab import Focus, JobsTab
from quantui.web.models_tab import ModelsTab
from quantui.web.parts import on, render, view
from quantui.web.quantize_tab import QuantizeTab, Started

_TABS = ("hardware", "quantize", "jobs", "models", "chat")
_FIRST_TAB = "quantize"
_DAY_SECONDS = 86_400

# The open tab is kept in the address, so that a reload comes back to it.
_REMEMBER_TAB = """() => {
    const url = new URL(location);
    url.searchParams.set("tab", "%s");
    history.replaceState(null, "", url);
}"""


def build_page(limits: Limits | None) -> gr.Blocks:
    room = ChatRoom()
    with gr.Blocks(title="QuantUI", analytics_enabled=False, delete_cache=(_DAY_SECONDS, _DAY_SECONDS)) as page:
        script = (bundled("assets") / "app.js").read_text(encoding="utf-8")
        links = view(render("masthead", public=bool(limits)), "masthead", events=[], script=script)
        with gr.Tabs(selected=_FIRST_TAB, elem_id="tabs", overflow_behavior="wrap") as tabs:
            panes = {name: gr.Tab(name.title(), id=name, elem_id=name, render_children=True) for name in _TABS}
            with panes["hardware"]:
                hardware_tab(panes["hardware"])
            with panes["quantize"]:
                quantize = QuantizeTab(page, limits)
            with panes["jobs"]:
                jobs = JobsTab(panes["jobs"], [pane for name, pane in panes.items() if name != "jobs"])
            with panes["models"]:
                models = ModelsTab(panes["models"], room)
            with panes["chat"]:
                chat = ChatTab(panes["chat"], room, limits)

        for name, pane in panes.items():
            on(pane.select, None, js=_REMEMBER_TAB % name)
        on(page.load, _reopen_tab, outputs=tabs)
        on(quantize.started.change, _open_job, quantize.started, [jobs.focus, tabs])
        for name, tab in {"quantize": quantize, "jobs": jobs, "models": models, "chat": chat}.items():
            arrived = on(getattr(links, f"to_{name}"), *getattr(tab, "arrival", [lambda: None]))
            opened = on(arrived.then, lambda name=name: gr.Tabs(selected=name), outputs=tabs)
            if tab is chat:
                on(opened.then, *chat.after_arrival)
    return page


def _open_job(started: Started) -> tuple[Focus, gr.Tabs]:
    return Focus(started.job_id, demo=started.job_id if started.is_demo else None), gr.Tabs(selected="jobs")


def _reopen_tab(request: gr.Request) -> object:
    name = request.query_params.get("tab")
    return gr.Tabs(selected=name) if name in _TABS and name != _FIRST_TAB else gr.skip()
