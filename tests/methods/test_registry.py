"""The method that the architecture page walks through, taken from that page."""

import re
from pathlib import Path

import quantui
from quantui.methods.method import Cost, Method
from quantui.methods.registry import METHODS
from tests.models.sweep import distance, streamed_logits

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_a_method_needs_only_its_line_in_the_registry(tiny_model, tmp_path, monkeypatch):
    names = {"Method": Method, "Cost": Cost}
    exec(re.search(r"```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    monkeypatch.setitem(METHODS, "pruned", names["Pruned"]())
    assert quantui.plan(tiny_model(), method="pruned").seconds > quantui.plan(tiny_model(), method="rtn").seconds
    results = [
        quantui.quantize(tiny_model(), tmp_path / name, method=name, bits=8, report=False) for name in ("rtn", "pruned")
    ]
    plain, pruned = (distance(streamed_logits(each.output), streamed_logits(tiny_model())) for each in results)
    assert 5 * plain < pruned < 1
    assert "| method | pruning, then rounding |" in (results[1].output / "README.md").read_text()
