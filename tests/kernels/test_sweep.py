import itertools
from functools import partial

import pytest
import torch

from quantui.backends.kernels import Kernels
from quantui.backends.sweep import native_sweep
from quantui.core.scheme import GROUP_SIZES, IntScheme
from quantui.methods.gptq import integer_sweep, sweep
from quantui.methods.hessian import factorize
from tests.kernels.paths import BASELINE, TESTED_PATHS, library_for


@pytest.mark.parametrize("path", TESTED_PATHS)
@pytest.mark.parametrize("size", GROUP_SIZES)
def test_the_native_column_loop_rounds_as_torch_does(path, size):
    torch.manual_seed(0)
    kernels, inputs = Kernels(library_for(path), path, threads=2), torch.randn(300, size).cumsum(1)
    factor, same = factorize(inputs.T @ inputs, IntScheme(4, size)), []
    for bits, symmetric, (lanes, count) in itertools.product((2, 4, 6), (True, False), [(1, 1), (16, 4), (37, 7)]):
        scheme, wanted = IntScheme(bits, size, symmetric), torch.randn(size, lanes)
        grids = scheme.fit(wanted, torch.arange(size), None, count)
        problem = factor.lower.T @ wanted, factor.lower, factor.pivots
        levels, best = integer_sweep(partial(native_sweep, kernels), scheme, *problem, grids)
        expected_levels, expected_best = sweep(*problem, grids, torch.arange(size), scheme)
        same.append((levels == expected_levels).all(0) & (best == expected_best))
    # Sums in another order can tip a value that lies on a tie, and the rest of its lane with it.
    assert torch.cat(same).float().mean() > 0.98


def test_shapes_are_checked_before_native_code_sees_them():
    kernels, ones = Kernels(library_for(BASELINE), BASELINE, threads=1), torch.ones
    with pytest.raises(ValueError, match="do not make a sweep"):
        native_sweep(kernels, ones(32, 5), ones(32, 32), ones(32), ones(2, 5), ones(2, 4), 15)
