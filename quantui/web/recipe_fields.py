"""The wizard's second step. Where the model will run narrows the other choices to what loads there."""

import json
from typing import Any

import gradio as gr

from quantui.core.paths import unquote
from quantui.core.scheme import BIT_WIDTHS, GROUP_SIZES
from quantui.distributed.options import ray_obstacle
from quantui.formats.registry import DEFAULT_FORMAT, FORMATS
from quantui.hardware.gpu import probe_gpus
from quantui.methods.keep import parse_keep
from quantui.methods.recipe import EFFORTS, METHODS, Recipe
from quantui.planning.job_spec import JobSpec
from quantui.planning.size_options import size_settings
from quantui.planning.sizes import size_name
from quantui.web.gguf_fields import GgufFields
from quantui.web.parts import METHOD_NAMES, Form, function, heading, line, on, segments, show_changes, view
from quantui.web.search_fields import SearchFields

_HERE = "QuantUI"
_AUTO = "auto"
_AUTO_CHOICE = ("Auto", _AUTO)
_DEVICES = [_AUTO_CHOICE, ("CPU", "cpu")]
_GGUF = "gguf"
_RUNTIMES = [_HERE, "llama.cpp", "Ollama"]
_RUNTIMES = list(dict.fromkeys([*_RUNTIMES, *(runtime for format in FORMATS.values() for runtime in format.runtimes)]))
_DEFAULT = Recipe()
# For other formats, and for GGUF.
_BITS_INFO = ("Fewer is smaller. Below 4, quality falls fast.", "In place of a type: one width for every layer.")
_TARGET_INFO = (
    "In place of bits: each layer gets its own width.",
    "Or sizes of your own, parted by commas.",
)


class RecipeFields:
    def __init__(self, public: bool) -> None:
        heading("How should it be rounded?", "Anything left on Auto is chosen for this model and this machine.")
        self.advice = view(elem_id="advice", events=["usual_format"])
        self._runtime = segments(
            _RUNTIMES, "Where will it run?", "Only what loads there is offered below. For LM Studio, take llama.cpp."
        )
        self.search = SearchFields(public)
        self.gguf = GgufFields(public)
        with gr.Row(elem_id="widths"):
            self._bits = segments(_numbers(BIT_WIDTHS), "Bits per weight", _BITS_INFO[0])
            self._target = line("Target size", _TARGET_INFO[0], "Such as 900MB")
        self._open = {
            "bits": self._bits,
            "method": segments(
                [_AUTO_CHOICE, *((METHOD_NAMES[method], method) for method in METHODS)],
                "Method",
                "GPTQ makes up for each rounding error. AWQ protects the weights that matter. "
                "Plain rounding loses most.",
            ),
            "effort": segments(
                [_AUTO_CHOICE, *((effort.title(), effort) for effort in EFFORTS)],
                "Effort",
                "More time buys quality. The size stays the same.",
            ),
        }
        self._machine: dict[str, Any] = {}
        with gr.Accordion("Expert settings", open=False, elem_classes="fold") as self._fold:
            self._expert()
            if not public:
                self._machine = _machine_fields()
        self._folded: dict[str, Any] = {"format": self._format, "group_size": self._group, "keep": self._keep}
        self._folded |= {"revision": self.revision, "tensor_parallel": self._parallel, "seed": self._seed}
        self._folded |= {"asymmetric": self._asymmetric, "keep_basis": self._keep_basis, **self._machine}
        self.fields = {"runtime": self._runtime, **self._open, **self._folded}
        self.fields |= {"target_size": self._target, **self.gguf.fields, **self.search.fields}
        self.for_new_model: Form = {self.revision: ""} | ({} if public else {self._machine["trust_remote_code"]: False})
        """A revision, and trust in code, are one model's, and must not pass to the next that is named."""
        self.previewed = [self._seed, *self.for_new_model]
        """The fields that a preview of the calibration text depends on."""

        for field in (self._runtime, self._format, self._asymmetric):
            self._narrow(field.input, runtime_changed=field is self._runtime)
        self._arrange([self._target.change, self.gguf.types.change])
        show_changes([field.change for field in self._folded.values()], self._fold, [*self._folded.values()])

    def follow(self, filling: Any) -> Any:
        """Fields in a closed fold tell nobody that they were set. Returns the event after which all are settled."""
        narrowed = self._narrow(filling.then, runtime_changed=False)
        show_changes(narrowed.then, self._fold, [*self._folded.values()])
        self.search.count_changes_after(filling.then)
        return narrowed

    def forget_model_after(self, events: list[Any]) -> None:
        for field, blank in self.for_new_model.items():
            cleared = on(events, None, outputs=field, js=f"() => {json.dumps(blank)}", trigger_mode="multiple")
            show_changes(cleared.then, self._fold, [*self._folded.values()])

    def _narrow(self, event: Any, runtime_changed: bool) -> Any:
        narrowed = [self._format, self._bits, self._asymmetric, self._target]
        narrow = function("narrow", "choices", _offered(), runtime_changed)
        done = on(event, None, [self._runtime, *narrowed[:-1]], narrowed, js=narrow, trigger_mode="multiple")
        return self._arrange(done.then)

    def _arrange(self, events: Any) -> Any:
        arrange = function("narrow", "sizes", _BITS_INFO, _TARGET_INFO)
        fields, arranged = [self._format, self.gguf.types, self._target], [self.gguf.block, self._bits, self._target]
        return on(events, None, fields, arranged, js=arrange, trigger_mode="multiple")

    def _expert(self) -> None:
        formats = [(format.title, name) for name, format in FORMATS.items()]
        self._format = segments(formats, "Format", "How it is saved. Any method suits any format.")
        self._group = segments(
            _numbers(GROUP_SIZES),
            "Group size",
            "Weights that share a scale. Fewer is more exact, and a little larger.",
        )
        self._keep = line(
            "Layers to keep",
            "They stay in floats, or get the bits after =. Part several with commas.",
            "Such as down_proj=8, layers.0, lm_head=8",
        )
        self.revision = line("Revision", "A branch, tag or commit on the Hub.", "main")
        with gr.Row():
            self._parallel = gr.Number(1, label="Tensor parallel", info="Pads it so that this many GPUs can split it.")
            self._seed = gr.Number(_DEFAULT.seed, label="Seed of the job", info="For every random choice.")
        with gr.Row():
            self._asymmetric = gr.Checkbox(label="Asymmetric", info="Gives each group an offset. Fewer tools load it.")
            self._keep_basis = gr.Checkbox(label="Keep the basis", info="Adapters made for the original still fit.")

    def usual_format(self) -> Form:
        return {self._runtime: _HERE, self._format: DEFAULT_FORMAT}

    def values_of(self, spec: JobSpec) -> Form:
        recipe = spec.recipe
        values = vars(spec) | vars(recipe) | {"runtime": _HERE, "group_size": recipe.group_size or _AUTO}
        values["gguf_type"] = [each.gguf_type for each in spec.recipes if each.gguf_type]
        values["target_size"] = ", ".join(size_name(each.target_size) for each in spec.recipes if each.target_size)
        values["keep"] = ", ".join(recipe.keep)
        if recipe.mixes_types or spec.task:
            values["bits"] = _AUTO
        return {
            field: str(values[name] or "") if isinstance(field, gr.Textbox) else values[name]
            for name, field in self.fields.items()
            if name in values and name not in self.search.fields
        } | self.search.values_of(spec)

    def undecided(self, form: Form) -> frozenset[str]:
        names = {name for name, field in self._open.items() if form[field] == _AUTO}
        asks_for_integers = "bits" not in names or form[self._group] != _AUTO or form[self._asymmetric]
        if self.is_gguf(form) and not (asks_for_integers or self._sizes(form)):
            names.add("gguf_type")
        return frozenset(names)

    def is_gguf(self, form: Form) -> bool:
        return form[self._format] == _GGUF

    def runtime(self, form: Form) -> str | None:
        return None if form[self._runtime] == _HERE else form[self._runtime]

    def recipe_settings(self, form: Form) -> dict[str, Any]:
        """With `more_sizes`, if there are any."""
        settings = {name: form[field] for name, field in self._open.items() if form[field] != _AUTO}
        settings |= {
            "format": form[self._format],
            "group_size": None if form[self._group] == _AUTO else form[self._group],
            "asymmetric": form[self._asymmetric],
            "keep_basis": form[self._keep_basis],
            "keep": parse_keep(form[self._keep]),
            "tensor_parallel": form[self._parallel],
            "seed": form[self._seed],
        }
        if (sizes := self._sizes(form)) or self.search.is_on(form):
            settings.pop("bits", None)  # Its field is switched off.
        return settings | size_settings(settings | sizes)

    def _sizes(self, form: Form) -> dict[str, Any]:
        """Ticks stay while another format hides them, and all sizes while a search does."""
        if self.search.is_on(form):
            return {}
        types = self.gguf.ticked(form) if self.is_gguf(form) else None
        sizes = {"gguf_type": types, "target_size": unquote(form[self._target] or "")}
        return {name: given for name, given in sizes.items() if given}

    def search_settings(self, form: Form) -> dict[str, Any]:
        return self.search.spec_settings(form, form[self._format], not form[self._asymmetric], self.runtime(form))

    def spec_settings(self, form: Form) -> dict[str, Any]:
        given = {name: form[field] for name, field in (self._machine | {"revision": self.revision}).items()}
        given = {name: unquote(value) if isinstance(value, str) else value for name, value in given.items()}
        if (given.get("threads") or "").isdecimal():
            given["threads"] = int(given["threads"])
        return {name: value for name, value in given.items() if value not in ("", None)}


def _machine_fields() -> dict[str, Any]:
    devices = [*_DEVICES, *((f"GPU {gpu.index}", gpu.device) for gpu in probe_gpus()[0])]
    fields: dict[str, Any] = {"device": segments(devices, "Device", "Where the job computes.")}
    with gr.Row():
        fields["max_memory"] = line("Memory limit", "The job keeps the rest on disk.", "Such as 4GB")
        fields["threads"] = line("Threads", "Fewer leave the machine usable.", "All cores")
    fields["ray"] = line(
        "Ray cluster",
        ray_obstacle() or "Spreads the job over several GPUs or machines. `local` uses all of this machine's GPUs.",
        "local, or HOST:PORT",
        interactive=not ray_obstacle(),
    )
    fields["trust_remote_code"] = gr.Checkbox(
        label="Trust the model's own code", info="Runs Python files from the model with your rights. Read them first."
    )
    return fields


def _numbers(numbers: tuple[int, ...]) -> list[tuple[str, Any]]:
    return [_AUTO_CHOICE, *((str(number), number) for number in numbers)]


def _offered() -> dict[str, Any]:
    """By runtime, then format, then symmetry: the widths that load, and whether they may be mixed."""

    def loads(runtime: str, format: str, symmetric: bool) -> dict[str, Any]:
        uniform, mixed = (
            FORMATS[format].widths(symmetric, mixed, None if runtime == _HERE else runtime) for mixed in (False, True)
        )
        return {"widths": [width for width in BIT_WIDTHS if width in uniform], "mixes": len(mixed) > 1}

    return {
        runtime: {
            format: {
                "name": FORMATS[format].title,
                "symmetric": loads(runtime, format, symmetric=True),
                "asymmetric": loads(runtime, format, symmetric=False),
            }
            for format in FORMATS
            if runtime in (_HERE, *FORMATS[format].runtimes)
        }
        for runtime in _RUNTIMES
    }
