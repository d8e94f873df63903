"""The formats that a result can be saved in, and what each runtime loads."""

from collections.abc import Collection
from dataclasses import dataclass

from quantui.core.scheme import BIT_WIDTHS, STORED_WIDTHS, IntScheme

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
# Those of Marlin, vLLM's kernel for every NVIDIA GPU. Other widths depend on the GPU and on vLLM's version.
_MARLIN = Support((4, 8), (4,), mixed=True)
_GGUF = Support((4, 5, 8), (4,), mixed=True)

RUNTIMES = {
    "transformers": {DEFAULT_FORMAT: _ANY, "gptq": _UNIFORM, "awq": _AWQ, "gguf": _GGUF, "float": _UNIFORM},
    "vLLM": {DEFAULT_FORMAT: _MARLIN, "gptq": Support((4, 8), (), mixed=True), "awq": _AWQ, "float": _UNIFORM},
    "llama.cpp": {"gguf": _GGUF},
    "Ollama": {"gguf": _GGUF},
}
"""QuantUI itself loads all of these."""


def loadable_widths(format: str, symmetric: bool, mixed: bool, runtime: str | None = None) -> tuple[int, ...]:
    """The widths that this runtime loads, or by default that any other than QuantUI does. Nothing else is written."""
    widths = {name: own[format].widths(symmetric, mixed) for name, own in RUNTIMES.items() if format in own}
    written = tuple(sorted({bits for own in widths.values() for bits in own}))
    own = written if runtime is None else widths.get(runtime, ())
    return () if mixed and own != written else own  # A size target may use any of them.


def runtimes_for(format: str, schemes: Collection[IntScheme | None]) -> list[str]:
    """The other runtimes that have kernels for these schemes in this format. None stands for a float linear."""
    packed = {scheme for scheme in schemes if scheme}
    return [
        runtime
        for runtime, formats in RUNTIMES.items()
        if format in formats
        and all(each.bits in formats[format].widths(each.symmetric, len(packed) > 1) for each in packed)
    ]


def writable(format: str, schemes: Collection[IntScheme | None]) -> bool:
    return bool(runtimes_for(format, schemes))


def list_widths(widths: Collection[int]) -> str:
    *others, last = map(str, sorted(widths))
    return f"{', '.join(others)} or {last} bits" if others else f"{last} bits"
