import itertools
from dataclasses import replace

import pytest
import torch

from quantui.backends.kernels import Kernels
from quantui.backends.packing import Packer
from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES, STORED_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight
from tests.kernels.paths import TESTED_PATHS, library_for

# (tokens, rows, columns): around the edges of a tile, a panel, a slab and a batch.
SHAPES = [(1, 1, 128), (1, 77, 1152), (2, 16, 128), (7, 33, 384), (19, 17, 1152), (9, 50, 256), (184, 5, 128)]


@pytest.fixture(params=TESTED_PATHS)
def kernels(request):
    torch.manual_seed(0)
    return Kernels(library_for(request.param), request.param, threads=3)


@pytest.fixture
def packer(kernels):
    return Packer(kernels)


def random_weight(scheme, rows, columns, scale_type=torch.float16):
    groups = (rows, columns // scheme.group_size)
    scales = (torch.randn(groups) * 10 ** torch.empty(groups).uniform_(-6, 0)).to(scale_type)
    codes, zeros = (torch.randint(scheme.max_code + 1, shape) for shape in ((rows, columns), groups))
    return QuantizedWeight.from_codes(scheme, codes, scales, zeros)


def rounded_to_int8(inputs, block):
    blocks = inputs.unflatten(1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks.double() * (1 / scales)).round() * scales).flatten(1)


def assert_product(found, inputs, weight, bias, bound):
    """Equal but for float32 rounding, of terms whose weights are no larger than `bound`."""
    inputs, weight = inputs.double(), weight.double()
    error = (found - (inputs @ weight.T + bias)).abs()
    assert (error <= 2e-6 * (inputs.abs() @ bound.double().T + abs(bias))).all()


@pytest.mark.parametrize("path", TESTED_PATHS)
def test_self_test_passes(path):
    assert library_for(path).quantui_path_problem(path.encode()) == b""


@pytest.mark.parametrize(
    ("bits", "group", "symmetric"), list(itertools.product(STORED_WIDTHS, GROUP_SIZES, [True, False]))
)
def test_integer_weights_match_float_maths(kernels, packer, bits, group, symmetric):
    for index, (tokens, rows, columns) in enumerate(SHAPES):
        scale_type = torch.float32 if index % 3 == 1 else torch.float16
        weight = random_weight(IntScheme(bits, group, symmetric), rows, columns, scale_type)
        bias = torch.randn(rows) if index % 2 else None
        inputs = torch.randn(tokens, columns)
        inputs[:, 5] *= 1e4
        found = kernels.linear(packer.matrix(weight, bias), inputs)
        bound = weight.scales.abs().repeat_interleave(group, 1) * 2 ** (bits - 1)
        rounded = rounded_to_int8(inputs, min(group, 64))
        assert_product(found, rounded, weight.dequantize(), 0.0 if bias is None else bias, bound)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_float_weights_match_float_maths(kernels, packer, dtype):
    for tokens, rows, columns in [*SHAPES, (3, 70, 1), (1, 130, 201)]:
        weight, bias, inputs = torch.randn(rows, columns).to(dtype), torch.randn(rows), torch.randn(tokens, columns)
        assert_product(kernels.linear(packer.matrix(weight, bias), inputs), inputs, weight, bias, weight.abs())


@pytest.mark.parametrize("bits", STORED_WIDTHS)
@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_codes_and_activations_do_not_saturate(kernels, packer, bits, symmetric):
    scheme = IntScheme(bits, 128, symmetric)
    codes = torch.tensor([[0], [scheme.max_code]]).expand(2, 128)
    weight = QuantizedWeight.from_codes(scheme, codes, torch.ones(2, 1), scheme.max_code - codes[:, :1])
    matrix, inputs = packer.matrix(weight), torch.tensor([[127.0], [-127.0]]).expand(2, 128)
    for some in (inputs, inputs[:1], inputs[1:]):
        assert torch.equal(kernels.linear(matrix, some), some @ weight.dequantize().T)


def test_a_token_does_not_depend_on_its_neighbours(kernels, packer):
    inputs = torch.randn(19, 1152)
    for weight in (random_weight(IntScheme(4, 64, False), 70, 1152), torch.randn(70, 1152).bfloat16()):
        matrix = packer.matrix(weight)
        together = kernels.linear(matrix, inputs)
        for size in (1, 4, 5):
            assert torch.equal(together, torch.cat([kernels.linear(matrix, some) for some in inputs.split(size)]))


def test_zero_tiny_and_invalid_activations(kernels, packer):
    matrix = packer.matrix(random_weight(IntScheme(4, 32), 20, 64))
    found = kernels.linear(matrix, torch.tensor([[0.0], [1e-42], [torch.nan], [torch.inf]]).expand(4, 64))
    assert (found[:2] == 0).all()
    assert found[2:].isnan().all()
    assert kernels.linear(matrix, torch.empty(0, 64)).shape == (0, 20)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_stays_within_a_step(kernels, packer, bits):
    weight = torch.randn(21, 64).bfloat16()
    weight[3] = 0
    basis = torch.zeros(64), torch.ones(64)
    head = packer._pack_head(packer.table(weight), 21, IntScheme(bits, 32), *basis, packer._take)
    found = kernels.linear(head.matrix, torch.eye(64)).T
    groups = weight.float().unflatten(1, (-1, 32))
    steps = groups.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)
    errors = (found.unflatten(1, (-1, 32)) - groups).abs()
    assert (errors <= 1.1 * steps).all()
    assert errors.mean() < 0.3 * steps.mean()


def test_wrong_shapes_never_reach_native_code(kernels, packer):
    weight = random_weight(IntScheme(4, 32, False), 16, 64)
    for damaged in (replace(weight, packed=weight.packed[:8]), replace(weight, zeros=weight.zeros[:, :1])):
        with pytest.raises(QuantUIError, match="differ in shape"):
            packer.matrix(damaged)
    with pytest.raises(QuantUIError, match="groups of 16"):
        packer.matrix(random_weight(IntScheme(4, 16), 16, 64))
    with pytest.raises(ValueError, match="bias"):
        packer.matrix(weight, torch.zeros(15))
    with pytest.raises(ValueError, match="64 columns"):
        kernels.linear(packer.matrix(weight), torch.zeros(1, 32))


@pytest.mark.parametrize("bits", STORED_WIDTHS)
def test_codes_take_their_own_width_in_memory(kernels, packer, bits):
    weight = random_weight(IntScheme(bits, 64), 32, 256)
    size = kernels.library.quantui_matrix_bytes(packer.matrix(weight))
    assert size == weight.packed.nbytes + 2 * weight.scales.numel()


def test_borrowed_threads_give_the_same_product(kernels, packer, request):
    borrowing = Kernels(kernels.library, request.node.callspec.params["kernels"], threads=3, borrow_threads=True)
    matrix, inputs = packer.matrix(random_weight(IntScheme(4, 64), 200, 128)), torch.randn(2, 20, 128)
    assert torch.equal(borrowing.linear(matrix, inputs), kernels.linear(matrix, inputs))
