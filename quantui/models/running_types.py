"""What the backends hold a GGUF type's weights as. Their kernels take uniform integers only."""

import math

from quantui.core.scheme import IntScheme
from quantui.sources.mxfp4_tensors import CODES
from quantui.sources.source import Source

BLOCKS_RUN_AS = IntScheme(8, 32)
_ALREADY_INTEGERS = ("Q4_0", "Q5_0", "Q8_0")


def running_bytes(source: Source) -> int:
    """Of its weights once they are loaded, at most."""
    total = 0
    for name, info in source.tensors.items():
        if info.in_blocks and info.dtype not in _ALREADY_INTEGERS:
            total += BLOCKS_RUN_AS.nbytes((1, math.prod(info.shape)))
        else:
            total += info.nbytes * (2 if name.endswith(f".{CODES}") else 1)
    return total
