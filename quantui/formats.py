"""The formats that a result can be saved in, and what each runtime loads."""

from collections.abc import Collection
from dataclasses import dataclass

from quantui.scheme import BIT_WIDTHS, STORED_WIDTHS, Scheme

DEFAULT_FORMAT = "compressed-tensors"
FORMATS = (DEFAULT_FORMAT, "gptq", "awq", "gguf", "float")
GGUF_BLOCK = 32


@dataclass(frozen=True)
class Support:
    """The widths of one format that a runtime loads."""

    symmetric: tuple[int, ...]
    asymmetric: tuple[int, ...]
    mixed: bool = False
    """Whether layers may differ in width."""

    def widths(self, symmetric: bool, mixed: bool) -> tuple[int, ...]:
        if mixed and not self.mixed:
            return ()
        return self.symmetric if symmetric else self.asymmetric


_ANY = Support(STORED_WIDTHS, STORED_WIDTHS, mixed=True)
_UNIFORM = Support(BIT_WIDTHS, BIT_WIDTHS)
_AWQ = Support((4,), (4,))
_GGUF = Support((4, 5, 8), (4,), mixed=True)

RUNTIMES = {
    "transformers": {DEFAULT_FORMAT: _ANY, "gptq": _UNIFORM, "awq": _AWQ, "gguf": _GGUF, "float": _UNIFORM},
    "vLLM": {DEFAULT_FORMAT: _ANY, "gptq": Support((4, 8), (), mixed=True), "awq": _AWQ, "float": _UNIFORM},
    "llama.cpp": {"gguf": _GGUF},
    "Ollama": {"gguf": _GGUF},
}
"""QuantUI itself loads all of these."""


def loadable_widths(format: str, symmetric: bool, mixed: bool, runtime: str | None = None) -> tuple[int, ...]:
    """The widths that this runtime loads, or by default that any other than QuantUI does. Nothing else is written."""
    supports = (own[format] for name, own in RUNTIMES.items() if format in own and runtime in (None, name))
    return tuple(sorted({bits for support in supports for bits in support.widths(symmetric, mixed)}))


def runtimes_for(format: str, schemes: Collection[Scheme | None]) -> list[str]:
    """The other runtimes that load a model whose linears have these schemes. None stands for a float linear."""
    mixed = len(set(schemes)) > 1
    return [
        runtime
        for runtime, formats in RUNTIMES.items()
        if format in formats
        and all(each.bits in formats[format].widths(each.symmetric, mixed) for each in set(schemes) if each)
    ]


def list_widths(widths: Collection[int]) -> str:
    *others, last = map(str, sorted(widths))
    return f"{', '.join(others)} or {last} bits" if others else f"{last} bits"
