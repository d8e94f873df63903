"""Models: every finished result, with its report."""

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.chat import ChatRoom
from quantui.jobs.results import delete_result, list_results
from quantui.web.parts import notice, on, render, view


class ModelsTab:
    def __init__(self, tab: gr.Tab, room: ChatRoom) -> None:
        self._room = room
        self.shelf = view(render("waiting", message="Reading the results…"), "shelf")

        on(tab.select, _shelf, outputs=self.shelf)
        on(self.shelf.confirm, _confirm, outputs=self.shelf)
        on(self.shelf.remove, self._delete, outputs=self.shelf)

    def _delete(self, event: gr.EventData) -> str:
        self._room.unload(event.value)
        try:
            delete_result(event.value)
        except QuantUIError as error:
            return notice(error) + _shelf()
        return _shelf()


def _shelf(confirming: str = "") -> str:
    if results := [result for result in list_results() if result.record]:
        return render("models", results=results, confirming=confirming)
    return render(
        "empty", title="No models yet", text="Each finished job leaves its model here, with what it cost in quality."
    )


def _confirm(event: gr.EventData) -> str:
    return _shelf(event.value)
