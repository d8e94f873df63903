"""Quantize language models, measure what it cost, and run them."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantui.core.errors import QuantUIError
from quantui.core.start_up import limit_spinning

limit_spinning()  # Here, since every entry point and worker comes this way before it imports torch.

__all__ = ["QuantUIError", "compare", "convert", "evaluate", "load", "plan", "probe", "quantize"]

if TYPE_CHECKING:
    from quantui.api import plan, probe, quantize
    from quantui.engine.model import load
    from quantui.evaluation.evaluate import evaluate
    from quantui.jobs.comparing import compare
    from quantui.pipeline.conversion import convert
else:
    _MODULES = dict.fromkeys(("plan", "probe", "quantize"), "api")
    _MODULES |= {"convert": "pipeline.conversion", "evaluate": "evaluation.evaluate", "load": "engine.model"}
    _MODULES |= {"compare": "jobs.comparing"}

    def __getattr__(name: str) -> object:
        """Each function is imported on first use, so that `import quantui` is instant."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]
