"""The kernels of a model of Llama-3-8B's shape, compiled down to each GPU's machine code."""

import pytest
import torch

from quantui.backends.cuda.attention import Attention
from quantui.backends.cuda.blocks import Geometry, Stack
from quantui.backends.cuda.linear import Norm, TritonLinear
from quantui.backends.cuda.sweep import fused_sweep
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from tests.cuda.compiling import Compiler, machine_code

GPU = torch.device("cuda:0")
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # The most that one program may have.


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=GPU)


def linear(scheme, parts=1):
    weight = empty(14_336, 4096, dtype=torch.bfloat16)
    if scheme:
        groups = empty(14_336, 4096 // scheme.group_size)
        weight = QuantizedWeight.from_codes(scheme, weight, groups, groups)
    return TritonLinear(Stack([weight] * parts, [None] * parts, gated=parts == 2), GPU)


def launch_each_kernel():
    norm, gated = Norm(empty(4096), 1e-5), linear(IntScheme(4, 128), parts=2)
    gated.forward_normed(empty(1, 4096), norm)
    linear(IntScheme(8, 32, symmetric=False)).add_to_residual(empty(1, 4096, dtype=torch.bfloat16), empty(1, 14_336))
    gated.forward_normed(empty(180, 4096), norm)
    linear(None).forward_normed(empty(180, 4096), norm)
    attention = Attention(Geometry(32, 8, 128, 1e-5, torch.empty(4096, 128)), GPU)
    for tokens, tiles in ((1, 1), (180, 12)):
        attention(empty(tokens, 6144), empty(tiles, 4, dtype=torch.int64), 0, empty(2, 128), 4096)
    fused_sweep(empty(128, 4096), empty(128, 128), empty(128), empty(8, 4096), empty(8, 4096), 15)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_to_the_code_that_was_meant(tmp_path, monkeypatch, capability):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with Compiler(capability) as compiler:
        launch_each_kernel()
    assert len({kernel.name for kernel in compiler.kernels}) == 7
    for kernel in compiler.kernels:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        assert ("mma" in kernel.asm["ptx"].partition(".debug")[0]) == (kernel.name in ("matrix_product", "attend"))

    # A program of the 4-bit matrix-vector kernel gives each thread 8 rows of 32 weights.
    instructions, resources = machine_code(compiler.kernels[0], tmp_path)
    assert instructions.total() < 4.5 * 8 * 32
    assert instructions["LDG.E.EF.128"] == 8
    assert resources["STACK"] == 0 and resources["REG"] <= 128
    assert not [name for name in instructions if name.startswith(("I2F", "FFMA.FTZ", "FMUL.FTZ"))]
    assert machine_code(compiler.kernels[1], tmp_path)[1]["STACK"] == 0  # Nor does the 8-bit one spill.
    assert compiler.kernels[-1].metadata.shared == 0
