"""What the backends hold a GGUF type's weights as. Their kernels take uniform integers only."""

import math

from quantui.core.ggml_types import GgmlScheme
from quantui.core.scheme import IntScheme, Scheme
from quantui.sources.mxfp4_tensors import CODES
from quantui.sources.source import Source

BLOCKS_RUN_AS = IntScheme(8, 32)
_ALREADY_INTEGERS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}


def running_scheme(scheme: Scheme) -> Scheme:
    if not isinstance(scheme, GgmlScheme):
        return scheme
    return IntScheme(_ALREADY_INTEGERS[scheme.name], 32) if scheme.name in _ALREADY_INTEGERS else BLOCKS_RUN_AS


def running_bytes(source: Source) -> int:
    """Of its weights once they are loaded, at most."""
    total = 0
    for name, info in source.tensors.items():
        if info.in_blocks and info.dtype not in _ALREADY_INTEGERS:
            total += math.prod(info.shape) * 34 // 32
        else:
            total += info.nbytes * (2 if name.endswith(f".{CODES}") else 1)
    return total
