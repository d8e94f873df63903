import contextlib
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is for Linux.


@pytest.fixture
def gpus():
    """Makes a context with a GPU: this machine's if it has one, or else two pretend ones."""
    import torch

    if torch.cuda.is_available():
        return lambda **options: contextlib.nullcontext()
    from tests.cuda.pretend import PretendGpus

    return lambda **options: PretendGpus(80 * 10**9, 40 * 10**9, **options)


@pytest.fixture(autouse=True)
def fresh_state():
    import torch

    from quantui.methods.gptq import fused_kernel

    torch.manual_seed(0)
    yield
    fused_kernel.cache_clear()


@pytest.fixture
def in_float32(monkeypatch):
    """Nothing but rounding is then left. Loading is spared its own trials."""
    import torch

    from quantui.backends.cuda import decoder, linear
    from quantui.backends.slab_linear import SlabLinear

    monkeypatch.setattr(linear, "ACTIVATIONS", torch.float32)
    monkeypatch.setattr(decoder, "kernel_problem", lambda device: "")
    monkeypatch.setattr(decoder, "_agreeing", lambda backend, *model: backend)
    monkeypatch.setattr(decoder, "kernel_linears", lambda device: SlabLinear)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
