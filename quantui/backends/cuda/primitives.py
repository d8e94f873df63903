# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""What the kernels need of a GPU and Triton's language does not say."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def dot_bytes(first, second, codes, sums):
    """Adds the four bytes of `codes` times the two int16 of `first` and the two of `second`."""
    return tl.inline_asm_elementwise(
        "{.reg .b32 low; dp2a.lo.s32.u32 low, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, low;}",
        "=r,r,r,r,r",
        [first, second, codes, sums],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def nibbles_over_128(halves, SHIFT: tl.constexpr):
    """In bf16, two at a time: under the exponent of 128, a code is its own float."""
    return tl.inline_asm_elementwise(
        "{.reg .b32 moved; shf.r.wrap.b32 moved, $1, 0, $2; lop3.b32 $0, moved, 0x000f000f, 0x43004300, 0xea;}",
        "=r,r,r",
        [halves, tl.full(halves.shape, SHIFT, tl.int16)],
        tl.bfloat16,
        is_pure=True,
        pack=2,
    )
