"""The kernels of a model of Llama-3-8B's shape, compiled down to each GPU's machine code."""

import pytest
import torch

from quantui.backends.cuda.attention import Attention, Cache, Rotation
from quantui.backends.cuda.batch import Batch, Memory
from quantui.backends.cuda.linear import Choices, Norm, TritonLinear
from quantui.backends.cuda.recurrence import convolve, recur
from quantui.backends.cuda.sweep import fused_sweep
from quantui.backends.cuda.weights import Stack
from quantui.backends.decoder import Step
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.models.graph import Activation, Curve, Remember
from tests.cuda.compiling import Compiler, machine_code

GPU = torch.device("cuda:0")
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # The most that one program may have.


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=GPU)


def linear(scheme, parts=1, columns=4096):
    weight = empty(14_336, columns, dtype=torch.bfloat16)
    if scheme:
        groups = empty(14_336, columns // scheme.group_size)
        weight = QuantizedWeight.from_codes(scheme, weight, groups, groups)
    return TritonLinear(Stack([weight] * parts, [None] * parts, Activation(Curve.SILU) if parts == 2 else None), GPU)


def batches():
    slots = {0: Memory(torch.empty(0), torch.empty(0))}
    return [(tokens, Batch([Step(0, 0, [0] * tokens, 0)], slots, GPU)) for tokens in (1, 180)]


def attend(held, heads, inputs=3, **options):
    attention = Attention(Cache(held, inputs == 3, 4096, 0), heads, 0.1, **options)
    widths = heads * held.key_dim, held.heads * held.key_dim, held.heads * held.value_dim
    for tokens, batch in batches():
        attention(batch, *(empty(tokens, width) for width in widths[:inputs]))


def launch_each_kernel():
    norm, gated = Norm(empty(4096), 1e-5), linear(IntScheme(4, 128), parts=2)
    gated.forward(empty(1, 4096), norm)
    linear(IntScheme(8, 32, symmetric=False)).add_to_residual(empty(1, 4096, dtype=torch.bfloat16), empty(1, 14_336))
    gated.forward(empty(8, 4096), norm)
    gated.forward(empty(180, 4096), norm)
    linear(None).forward(empty(180, 4096), norm)
    head_norm, rotation = Norm(empty(128), 1e-5), Rotation(empty(4096, 128), neighbours=False)
    attend(Remember(8, 128, 128), 32, norms=[head_norm] * 2, rotation=rotation)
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

    # In a turn of the 4-bit matrix-vector kernel, each thread takes 4 rows of 32 weights. The first are fetched ahead.
    instructions, resources = machine_code(compiler.kernels[0], tmp_path)
    assert instructions["IDP.2A.LO.S16.U8"] + instructions["IDP.2A.HI.S16.U8"] == 4 * 32 // 2
    assert instructions["LDG.E.EF.128"] == 2 * 4
    assert compiler.kernels[0].metadata.shared <= 256  # Only sums pass between threads.
    assert resources["STACK"] == 0 and resources["REG"] <= 128
    assert machine_code(compiler.kernels[1], tmp_path)[1]["STACK"] == 0  # Nor does the 8-bit one spill.
    assert compiler.kernels[-1].metadata.shared == 0


def launch_the_other_families_kernels():
    """At the sizes of gpt-oss, Gemma 4, DeepSeek-V3, Qwen3.5 and Granite 4."""
    attend(Remember(8, 64, 64, 128), 64, sinks=empty(64), rotation=Rotation(empty(4096, 32), neighbours=True))
    for size in (256, 512):
        attend(Remember(2, size, size), 8, norms=[Norm(empty(size), 1e-6)] * 3)
    axes = empty(64, dtype=torch.int64)
    attend(Remember(2, 256, 256), 8, rotation=Rotation(empty(4096, 64), False, axes), sees_ahead=True)
    attend(Remember(1, 576, 512), 128, inputs=2)
    groups = empty(2880, 90)
    weight = QuantizedWeight.from_codes(IntScheme(4, 32, False), empty(2880, 2880), groups, groups)
    for tokens, batch in batches():
        choices = Choices.of(empty(tokens, 2), 4)
        for activation in (Activation(Curve.CLAMPED_SILU, 1.702, 7), Activation(Curve.GELU_TANH)):
            experts = TritonLinear(Stack([weight] * 8, [empty(2880)] * 8, activation, experts=4), GPU)
            experts.forward(empty(tokens, 2880), choices=choices)
        convolve(0, empty(8192, 1, 4), empty(8192), Curve.SILU, batch, empty(tokens, 8192))
        inputs = [empty(tokens, width) for width in (2048, 2048, 4096, 32, 32)]
        for count in (4, 5):
            recur(0, 16, empty(32), empty(32), batch, *inputs[:count])


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_other_families_kernels_compile_and_fit(tmp_path, monkeypatch, capability):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with Compiler(capability) as compiler:
        launch_the_other_families_kernels()
    assert len({kernel.name for kernel in compiler.kernels}) == 7
    for kernel in compiler.kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [IntScheme(4, 32), IntScheme(4, 128, False), IntScheme(8, 128, False), None], ids=str
)
def test_the_largest_tiles_fit_the_smallest_gpu(tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with Compiler(89) as compiler:
        layer = linear(scheme, columns=29_568)
        for tokens in (1, 16, 180):
            layer.add_to_residual(empty(tokens, 29_568, dtype=torch.bfloat16), empty(tokens, 14_336))
    for kernel in compiler.kernels:
        assert kernel.metadata.shared <= SHARED_BYTES[89]
        assert machine_code(kernel, tmp_path)[1]["STACK"] == 0
