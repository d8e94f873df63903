"""A scheme that is not uniform integers needs only its class and its line in the registry."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantui
from quantui.backends.in_torch import on_kernels
from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.core.weight_types import WEIGHT_TYPES
from quantui.core.weights import QuantizedWeight
from quantui.methods.awq import search_scales
from quantui.methods.grid import round_to_nearest
from quantui.results.record import read_record
from tests.methods.test_rounding import correlated, every_method, output_error
from tests.table_scheme import RUN, TABLE, TableScheme

SCHEME = TableScheme(4, 64)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(WEIGHT_TYPES, TableScheme.weight_type, TableScheme)


def uneven_weight():
    """Each run of 16 columns has its own size, so a column that is given another's sub-scale errs badly."""
    return torch.randn(24, 128) * torch.tensor([1, 0.2, 0.5, 0.2] * 2).repeat_interleave(16)


def test_every_method_rounds_against_it_and_gptq_does_best():
    weight, inputs = uneven_weight(), correlated(1024, 128)
    results = every_method(weight, inputs.T @ inputs, SCHEME.for_matrix(weight))
    errors = {name: output_error(weight, quantized, inputs) for name, quantized in results.items()}
    assert max(errors["gptq"], errors["two-sided"]) < errors["awq"] < errors["rtn"]
    assert (results["rtn"].dequantize() - weight).norm() < 0.1 * weight.norm()
    scales = search_scales([weight], inputs.T @ inputs, SCHEME, 4, torch.arange(128))
    assert set(scales.topk(2).indices.tolist()) == {3, 40}


@pytest.mark.parametrize("scheme", [SCHEME, IntScheme(3, 32), IntScheme(4, 64, symmetric=False)], ids=str)
def test_a_weight_is_split_stacked_saved_and_loaded(scheme, tmp_path):
    weight = round_to_nearest(uneven_weight(), scheme)
    QuantizedWeight.stack_rows([weight.take_rows(slice(5, None)), weight.take_rows(torch.arange(5))]).save(
        tmp_path / "w"
    )
    loaded = QuantizedWeight.load(tmp_path / "w", torch.device("cpu"))
    assert loaded.scheme == weight.scheme
    assert torch.equal(loaded.dequantize(), weight.dequantize().roll(-5, 0))


def test_rows_with_different_matrix_scales_are_not_stacked():
    with pytest.raises(ValueError, match="different schemes"):
        QuantizedWeight.stack_rows([round_to_nearest(size * uneven_weight(), SCHEME) for size in (1, 8)])


def test_integer_kernels_and_formats_never_read_its_codes():
    linear, inputs = nn.Linear(128, 24), torch.randn(3, 128)
    weight, expected = round_to_nearest(linear.weight.data, SCHEME), linear(inputs)
    with on_kernels({"up": linear}, {"up": weight}):
        assert torch.equal(linear(inputs), expected)
    with pytest.raises(TypeError, match="not uniform integers"):
        weight.zero_points()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_whole_job_selects_it_by_name_and_saves_it_as_floats(tiny_model, tmp_path, family):
    options = {"weight_type": "table", "format": "float", "group_size": 64, "samples": 2, "length": 64}
    plan = quantui.plan(tiny_model(family), **options)
    result = quantui.quantize(tiny_model(family), tmp_path, report=False, **options)
    record = read_record(tmp_path)
    assert (plan.weight_type, plan.scheme) == (record.recipe.weight_type, record.scheme) == ("table", SCHEME)
    assert result.size_bytes <= plan.output_bytes
    # Within a run of columns, every weight is one multiple of the table.
    runs = load_file(tmp_path / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"].float().view(-1, 1, RUN)
    levels = runs / runs.abs().amax(2, keepdim=True) * TABLE[TABLE > 0, None]
    assert (levels[..., None] - TABLE).abs().amin(3).amax(2).amin(1).max() < 1e-5
    assert quantui.evaluate(tmp_path, windows=1, length=64).kl < 0.1


def test_a_format_that_does_not_store_it_is_refused_in_the_plan(tiny_model):
    with pytest.raises(QuantUIError, match=r"gptq format does not store table weights\. Choose float"):
        quantui.plan(tiny_model(), weight_type="table", format="gptq")
