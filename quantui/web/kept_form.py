"""Fields that come back as their owner left them, after a reload or a restart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import Dependency
from gradio.utils import get_upload_folder

from quantui.web.parts import on
from quantui.web.visitor import visitor_of, visitors_of


def keep_form(page: gr.Blocks, name: str, fields: Mapping[str, Any]) -> Dependency:
    """The keys of `fields` are stored, so they must not be renamed. Returns the event that fills the fields in."""
    # In the browser, not in a `gr.State`, so that a window which outlives the app goes on saving.
    filled = gr.Checkbox(value=False, visible=False)
    classes = {field: list(field.elem_classes or ()) for field in fields.values()}
    for field, own in classes.items():
        field.elem_classes = [*own, "unfilled"]  # Hidden, or the kept value would replace what is typed meanwhile.

    def fill(request: gr.Request) -> dict[Any, Any]:
        kept = visitors_of(request).forms.read(visitor_of(request).owner, name)
        return {filled: True} | {
            field: gr.update(elem_classes=classes[field], **(_restored(field, kept[key]) if key in kept else {}))
            for key, field in fields.items()
        }

    def save(form: dict[Any, Any], request: gr.Request) -> None:
        if form[filled]:
            values = {key: _storable(field, form[field]) for key, field in fields.items()}
            visitors_of(request).forms.write(visitor_of(request).owner, name, values)

    changes = [field.change for field in fields.values()]
    on(changes, save, {filled, *fields.values()}, trigger_mode="always_last", preprocess=False)
    filling: Dependency = on(page.load, fill, outputs=[filled, *fields.values()])
    return filling


def _storable(field: Any, value: Any) -> Any:
    """An upload is kept as its place in the folder of uploads, which moves with the home folder."""
    if not isinstance(field, gr.File):
        return value
    files = value if isinstance(value, list) else [value] if value else []
    return {"uploads": ["/".join(Path(file["path"]).parts[-2:]) for file in files]}


def _restored(field: Any, value: Any) -> dict[str, Any]:
    """Nothing, for a value that the field no longer takes."""
    if isinstance(field, gr.File):
        named = (Path(get_upload_folder(), name) for name in value["uploads"])
        files = [str(file) for file in named if file.is_file()]
        return {"value": files if field.file_count == "multiple" else files[0]} if files else {}
    listed_only = isinstance(field, gr.Radio) or (isinstance(field, gr.Dropdown) and not field.allow_custom_value)
    if listed_only and value not in [choice for _, choice in field.choices]:
        return {}
    return {"value": value}
