"""The bytes of a GGUF result, before it is written. They are never too few, so that a size target is never passed."""

import math

from quantui.core.scheme import IntScheme, Scheme
from quantui.formats.description import GgufArchitecture, MatrixShape, ModelDescription
from quantui.sources.gguf_header import ALIGNMENT, LEGACY_BLOCK

SPLIT_BYTES = 49_000_000_000
"""Of the tensors in one file. The Hub takes files of up to 50 GB."""
_LATER_FILE_BYTES = 256  # At most: the counts, the architecture, the three keys of a split and the padding.


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def linear_bytes(shape: MatrixShape, scheme: Scheme) -> int:
    if not isinstance(scheme, IntScheme):
        return padded(scheme.nbytes(shape))
    return padded(math.prod(shape) // LEGACY_BLOCK * (4 * scheme.bits + (2 if scheme.symmetric else 4)))


def other_bytes(model: ModelDescription, architecture: GgufArchitecture) -> int:
    """All but the keys and each linear's `linear_bytes`. The tables count as Q8_0."""
    total = sum(24 + len(name) + 8 * len(shape) for name, shape in architecture.shapes.items())
    total += sum(padded(4 * len(values)) for values in architecture.derived.values())
    for name, places in architecture.places.items():
        module = name.removesuffix(".weight")
        if module in model.tables:
            total += linear_bytes(model.tables[module], IntScheme(8, LEGACY_BLOCK))
        elif shape := model.linears.get(module):
            # What loses its codes takes 16 bits, of which the linear's own bytes stand for at least 4.5.
            lost = [place.piece_shape(shape) for place in places if not keeps_codes(place.run(shape[1]), LEGACY_BLOCK)]
            total += sum(padded(math.prod(piece) * 23 // 16) for piece in lost) + ALIGNMENT * (len(places) - 1)
        else:
            info = model.source.tensors[name]
            for place in places:
                narrow = place.rule.narrow and info.dtype in ("BF16", "F16")
                total += padded((2 if narrow else 4) * math.prod(place.piece_shape(info.shape)))
    # Any two neighbouring files hold more than the limit.
    files = 2 * (4 * architecture.parameters // SPLIT_BYTES)
    return total + _LATER_FILE_BYTES * (files + bool(files))


def keeps_codes(run: int, block: int) -> bool:
    return run > 0 and run % block == 0
