"""The wizard's question of where a model will run, which narrows the other choices to what loads there."""

from typing import Any

import gradio as gr

from quantui.formats import DEFAULT_FORMAT, FORMATS, RUNTIMES, loadable_widths
from quantui.recipe import Recipe
from quantui.scheme import BIT_WIDTHS
from quantui.web.parts import on

_HERE = "QuantUI"
_NAMES = {"gptq": "GPTQ format", "awq": "AWQ format", "gguf": "GGUF", "float": "Floats"}


class FormatFields:
    def __init__(self) -> None:
        self.runtime = gr.Radio(
            [_HERE, *RUNTIMES],
            value=_HERE,
            label="Runs in",
            info="Only the formats and settings that it loads are offered.",
        )
        self.format = gr.Radio(
            _choices(_HERE), value=DEFAULT_FORMAT, label="Format", info="How it is saved. Any method suits any format."
        )

    def govern(self, bits: gr.Radio, asymmetric: gr.Checkbox, target: gr.Textbox) -> None:
        fields = [self.format, bits, asymmetric, target]
        changes = [self.runtime.input, self.format.input, asymmetric.input]
        on(changes, _narrow, [self.runtime, *fields[:-1]], fields, trigger_mode="always_last", preprocess=False)


def _choices(runtime: str) -> list[tuple[str, str]]:
    return [(_NAMES.get(format, format), format) for format in RUNTIMES.get(runtime, FORMATS)]


def _narrow(runtime: str, format: str, bits: int, asymmetric: bool) -> list[Any]:
    """A value that still loads is left alone, since the user may have changed it meanwhile."""
    offered = list(RUNTIMES.get(runtime, FORMATS))
    format = format if format in offered else offered[0]

    def widths(symmetric: bool, mixed: bool) -> tuple[int, ...]:
        return loadable_widths(format, symmetric, mixed, None if runtime == _HERE else runtime)

    has_zeros = bool(widths(symmetric=False, mixed=False))
    asymmetric = asymmetric and has_zeros
    uniform = [width for width in BIT_WIDTHS if width in widths(not asymmetric, mixed=False)]
    mixes = len(widths(not asymmetric, mixed=True)) > 1
    return [
        gr.update(choices=_choices(runtime), value=format),
        gr.update(choices=uniform) | ({} if bits in uniform else {"value": Recipe().bits}),
        gr.update(interactive=has_zeros, value=asymmetric),
        gr.update(interactive=mixes) | ({} if mixes else {"value": ""}),
    ]
