"""Quantize language models, measure what it cost, and run them."""

from quantui.api import convert, evaluate, load, plan, probe, quantize
from quantui.core.errors import QuantUIError

__all__ = ["QuantUIError", "convert", "evaluate", "load", "plan", "probe", "quantize"]
