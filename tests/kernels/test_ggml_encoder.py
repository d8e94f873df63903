import gguf
import pytest
import torch

from quantui.backends.ggml_encoder import round_panel
from quantui.backends.kernels import Kernels
from quantui.core.ggml_types import GRIDS, Codebook, ggml_scheme
from quantui.methods.ggml import round_rows, round_to_blocks
from quantui.methods.ggml_blocks import pack_blocks
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize
from tests.kernels.paths import BASELINE, TESTED_PATHS, library_for

CODEBOOKS = [name for name, grid in GRIDS.items() if isinstance(grid, Codebook)]


@pytest.fixture(scope="module")
def inputs():
    """Correlated, and of unequal sizes, so that both feedback and act-order matter."""
    torch.manual_seed(0)
    return (torch.randn(2048, 768) + torch.randn(2048, 64) @ torch.randn(64, 768) / 2) * torch.rand(768).add(0.5)


def awkward_rows(columns):
    torch.manual_seed(1)
    rows = torch.randn(12, columns) * torch.tensor([1e-7, 1e-4, 0.02, 1, 300, 1e9] * 2)[:, None]
    rows[6], rows[7, :300], rows[8], rows[9], rows[10, ::37] = 0, 0, rows[8].abs(), -1, 1e4
    return rows


def decoded(weight):
    return torch.from_numpy(gguf.dequantize(weight.packed.numpy(), gguf.GGMLQuantizationType[weight.scheme.name]))


@pytest.mark.parametrize("name", GRIDS)
def test_the_gguf_package_decodes_exactly_the_weights_that_the_feedback_saw(inputs, name):
    scheme = ggml_scheme(name)
    some = inputs[:, : 512 + scheme.group_size]
    for hessian in (factorize(some.T @ some, scheme), some.square().sum(0)):
        rounded = round_rows(awkward_rows(some.shape[1]), scheme, 16, hessian)
        assert torch.equal(decoded(pack_blocks(scheme, rounded)), rounded.values)
        assert rounded.values.isfinite().all()
        assert not rounded.values[6].any()


@pytest.mark.parametrize("name", GRIDS)
def test_each_type_errs_as_its_width_allows_and_feedback_more_than_halves_that(inputs, name):
    torch.manual_seed(2)
    scheme, weight = ggml_scheme(name), torch.randn(16, 768) / 50
    plain = decoded(round_to_nearest(weight, scheme)) - weight
    # No code of these bits can do better on normal weights than a ratio of 1.
    assert 1 < plain.square().mean() / weight.square().mean() * 4**scheme.bits_per_weight < 6
    fed_back = decoded(round_to_blocks(weight, scheme, 16, factorize(inputs[:1536].T @ inputs[:1536], scheme))) - weight
    assert (inputs[1536:] @ fed_back.T).square().sum() < 0.5 * (inputs[1536:] @ plain.T).square().sum()


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_cell_gets_the_nearest_of_all_entries_and_allowed_signs(name):
    torch.manual_seed(3)
    grid, weight, pivots = GRIDS[name], torch.randn(1, 256), torch.rand(256) + 0.1
    rounded = round_rows(weight, ggml_scheme(name), 16, pivots)
    entries = torch.from_numpy(getattr(gguf.quants, name).grid[0, 0]) * grid.multiplier
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * 8)
    signs = signs[signs.prod(1) > 0] if grid.even_signs else signs
    scales = rounded.units[0, 0, 0] * (rounded.scales[0] + 0.5)
    for first in range(0, 256, 40):
        cell, width = slice(first, first + 8), entries.shape[1]
        misses = (weight[0, cell] * signs).view(len(signs), -1, 1, width) - scales[first // grid.sub_block] * entries
        least = (misses.square() * pivots[cell].view(-1, 1, width)).sum(3).amin(2).sum(1).min()
        assert float((weight - rounded.values)[0, cell].square() @ pivots[cell]) == pytest.approx(
            float(least), rel=1e-4
        )


@pytest.mark.parametrize("path", [path for path in TESTED_PATHS if path != BASELINE])
def test_every_path_rounds_alike(inputs, path):
    torch.manual_seed(4)
    weight, same = torch.randn(5, 256), []
    factor = factorize(inputs[:, :256].T @ inputs[:, :256], ggml_scheme("Q4_K"))
    both = [Kernels(library_for(each), each, threads=2) for each in (BASELINE, path)]
    for name in GRIDS:
        first, second = (round_panel(each, ggml_scheme(name), weight, factor.lower, factor.pivots, 16) for each in both)
        same.append((first.values == second.values).all(1))
    # Sums in another order can tip a value that lies on a tie, and the rest of its row with it.
    assert torch.cat(same).float().mean() > 0.9


def test_shapes_are_checked_before_native_code_sees_them():
    kernels, ones = Kernels(library_for(BASELINE), BASELINE, threads=1), torch.ones
    with pytest.raises(ValueError, match="do not make a panel of Q4_K"):
        round_panel(kernels, ggml_scheme("Q4_K"), ones(2, 128), ones(128, 128), ones(128), 16)
