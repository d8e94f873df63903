"""Fields that come back as their owner left them, after a reload or a restart."""

import json
from collections.abc import Mapping
from typing import Any

import gradio as gr
from gradio.events import Dependency

from quantui.web.parts import Form, function, on, script, view
from quantui.web.uploads import uploaded_file
from quantui.web.visitor import caller_of, visitors_of


def keep_form(page: gr.Blocks, name: str, fields: Mapping[str, Any]) -> Dependency:
    """The keys of `fields` are stored, so they must not be renamed. Returns the event that fills the fields in.

    A window that reloads gets its own values back, and a new window the owner's latest.
    """
    # In the browser, not in a `gr.State`, so that a window which outlives the app goes on saving.
    snapshot = gr.Textbox("", visible=False)
    defaults = {key: field.value for key, field in fields.items()}
    classes = {field: list(field.elem_classes or ()) for field in fields.values()}
    for field, own in classes.items():
        field.elem_classes = [*own, "unfilled"]  # Hidden, or the kept value would replace what is typed meanwhile.

    def fill(own: str, request: gr.Request) -> Form:
        kept = json.loads(own) if own else visitors_of(request).forms.read(caller_of(request).owner, name)
        return {snapshot: "{}"} | {
            field: gr.update(elem_classes=classes[field], **(_restored(field, kept[key]) if key in kept else {}))
            for key, field in fields.items()
        }

    def save(values: str, request: gr.Request) -> None:
        visitors_of(request).forms.write(caller_of(request).owner, name, json.loads(values))

    view(script=script("form_saver"), server_functions=[save], visible="hidden", form=name)
    changes, take = [field.change for field in fields.values()], function("kept_form", "take", name, defaults)
    on(changes, None, [snapshot, *fields.values()], js=take, trigger_mode="multiple")
    recall = function("kept_form", "recall", name)
    filling: Dependency = on(page.load, fill, snapshot, [snapshot, *fields.values()], js=recall)
    return filling


def _restored(field: Any, value: Any) -> dict[str, Any]:
    """Nothing, for a value that the field no longer takes."""
    if isinstance(field, gr.File):
        files = [str(file) for file in map(uploaded_file, value["uploads"]) if file]
        return {"value": files if field.file_count == "multiple" else files[0]} if files else {}
    if isinstance(field, gr.CheckboxGroup):
        return {"value": [choice for _, choice in field.choices if isinstance(value, list) and choice in value]}
    listed_only = isinstance(field, gr.Radio) or (isinstance(field, gr.Dropdown) and not field.allow_custom_value)
    if listed_only and value not in [choice for _, choice in field.choices]:
        return {}
    return {"value": value}
