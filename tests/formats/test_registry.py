"""A new format takes a class and a line in the registry."""

import json

import pytest
import torch

import quantui
from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme, Scheme
from quantui.core.weights import QuantizedWeight
from quantui.formats.base import Support
from quantui.formats.reader import Checkpoint
from quantui.formats.registry import FORMATS
from quantui.formats.safetensors_format import SafetensorsFormat
from quantui.results.record import read_record
from quantui.results.shared_files import shared_files
from tests.formats.exported import PLAINLY, claimed

SCHEME = IntScheme(4, 32)
LINEAR = "model.layers.1.mlp.down_proj"


class Toy(SafetensorsFormat):
    """A byte for each code."""

    name = title = "toy"
    marks, own_files, settings_file = (".codes",), ("toy.json",), "toy.json"
    runtimes = dict.fromkeys(["Toybox"], Support(symmetric=(4,), asymmetric=()))

    def tensor_bytes(self, shape, scheme):
        return [shape[0] * shape[1], 4 * shape[0] * shape[1] // scheme.group_size]

    def encode(self, module, weight, model):
        return {"codes": weight.codes(), "steps": weight.scales}

    def decoder(self, encoding):
        return lambda parts: QuantizedWeight.from_codes(SCHEME, parts["codes"], parts["steps"])

    def settings(self, schemes, floats, model):
        return {"quant_method": self.name, "bits": SCHEME.bits, "group_size": SCHEME.group_size}

    def stored_scheme(self, shapes, encoding):
        return SCHEME


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, Toy.name, Toy())


def test_a_new_format_is_planned_written_read_described_and_shared(tiny_model, tiny_quantized, tmp_path):
    plan = quantui.plan(tiny_model(), format="toy", group_size=32)
    assert "The result is in the toy format, for QuantUI, Toybox." in plan.notes
    result = quantui.quantize(tiny_model(), tmp_path, format="toy", **PLAINLY)
    assert result.size_bytes <= plan.output_bytes <= 1.01 * result.size_bytes
    assert torch.equal(*(Checkpoint.open(folder).dense(LINEAR) for folder in (tmp_path, tiny_quantized())))
    assert claimed(tmp_path) == ["Toybox"]
    with shared_files(tmp_path, read_record(tmp_path)).files["toy.json"].open() as file:
        assert json.load(file)["bits"] == 4


def test_a_new_format_is_converted_to_and_from(tiny_quantized, tmp_path):
    toy = quantui.convert(tiny_quantized(), tmp_path / "toy", format="toy").output
    back = quantui.convert(toy, tmp_path / "back").output
    assert torch.equal(*(Checkpoint.open(folder).dense(LINEAR) for folder in (back, tiny_quantized())))
    assert (claimed(toy), claimed(back)) == (["Toybox"], ["transformers", "vLLM"])


def test_a_new_format_refuses_what_its_runtime_lacks(tiny_model):
    with pytest.raises(QuantUIError, match="The toy format and its runtimes do not take 8-bit weights"):
        quantui.plan(tiny_model(), format="toy", bits=8)


def test_a_runtime_loads_another_weight_type_only_if_it_names_it():
    class Table(Scheme):
        weight_type = "table"
        nbytes = fit = rounder = encode = decode = None

    assert "table weights" in Support((4,), ()).obstacle({Table(4, 32)}, "toy")
    assert not Support((), (), weight_types=("table",)).obstacle({Table(4, 32)}, "toy")
