"""The method that the architecture page walks through."""

import quantui
from quantui.methods.method import Cost, Method
from quantui.methods.quantizer import Quantizer
from quantui.methods.registry import METHODS
from tests.models.sweep import distance, streamed_logits


class Pruning(Quantizer):
    def quantize(self, sublayer):
        for linear in sublayer.linears().values():
            linear.weight.masked_fill_(linear.weight.abs() < linear.weight.std() / 2, 0)
        return super().quantize(sublayer)


class Pruned(Method):
    name, label, calibrates = "pruned", "pruning, then rounding", False

    def quantizer(self, context, batches):
        return Pruning(context)

    def cost(self, work):
        return Cost(multiply_adds=1e7 * work.sublayer.weights)


def test_a_method_needs_only_its_line_in_the_registry(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "pruned", Pruned())
    assert quantui.plan(tiny_model(), method="pruned").seconds > 2 * quantui.plan(tiny_model(), method="rtn").seconds
    results = [
        quantui.quantize(tiny_model(), tmp_path / name, method=name, bits=8, report=False) for name in ("rtn", "pruned")
    ]
    plain, pruned = (distance(streamed_logits(each.output), streamed_logits(tiny_model())) for each in results)
    assert 5 * plain < pruned < 1
    assert "| method | pruning, then rounding |" in (results[1].output / "README.md").read_text()
