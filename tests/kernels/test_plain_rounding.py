import itertools

import pytest
import torch

from quantui.backends.kernels import Kernels
from quantui.backends.rounding import native_rounding
from quantui.core.scheme import GROUP_SIZES, STORED_WIDTHS, IntScheme
from quantui.methods.grid import round_to_nearest
from tests.kernels.paths import TESTED_PATHS, library_for


@pytest.fixture(scope="module", params=TESTED_PATHS)
def kernels(request):
    return Kernels(library_for(request.param), request.param, threads=2)


def awkward_rows(dtype):
    """Enough for several pieces, with ties, groups of one sign or none, and both ends of the scales' range."""
    weight = torch.randn(67, 384, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs(), -weight[2].abs(), (4 * weight[3]).round() / 2
    weight[4] *= 1e-7
    weight[5] *= torch.finfo(dtype).max / 8
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_kernel_gives_the_bits_that_torch_does(kernels, dtype):
    weight = awkward_rows(dtype)
    schemes = itertools.starmap(IntScheme, itertools.product(STORED_WIDTHS, GROUP_SIZES, (True, False)))
    matrices = list(zip(itertools.cycle([weight, weight.T.contiguous().T, weight[5:6, :128]]), schemes))
    for (floats, scheme), found in zip(matrices, native_rounding(kernels, matrices), strict=True):
        expected = round_to_nearest(floats.float(), scheme)
        assert torch.equal(found.packed, expected.packed), scheme
        assert all(torch.equal(found.grid[name], grid) for name, grid in expected.grid.items()), scheme


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_groups_scale(kernels, symmetric, value):
    weight = torch.ones(32, 64)
    weight.diagonal().fill_(value)
    (found,) = native_rounding(kernels, [(weight, IntScheme(4, 32, symmetric))])
    assert found.scales.isnan().tolist() == [[True, False]] * 32


def test_shapes_are_checked_before_native_code_sees_them(kernels):
    with pytest.raises(ValueError, match="96 columns cannot be"):
        native_rounding(kernels, [(torch.ones(2, 96), IntScheme(4, 64))])
