"""gpt-oss keeps all of a block's experts in four MXFP4 tensors. Here each linear has its own, as in other formats."""

import re
from collections.abc import Iterator
from dataclasses import replace

from quantui.sources.headers import TensorInfo, part_of
from quantui.sources.llama_tensors import MAX_EXPERTS, Tensors

CODES, EXPONENTS = "weight_blocks", "weight_exponents"
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj_(blocks|scales)")


def experts_apart(stored: Tensors) -> Tensors:
    return dict(entry for name, whole in stored.items() for entry in _unfused(name, whole))


def _unfused(name: str, whole: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    fused = _FUSED.fullmatch(name)
    leaves = ("down_proj",) if fused and fused[2] == "down" else ("gate_proj", "up_proj")
    count, rows = (*whole.shape, 0, 0)[:2]
    usual = whole.dtype == "U8" and whole.nbytes and 0 < count <= MAX_EXPERTS and rows and rows % len(leaves) == 0
    if not (fused and usual):
        yield name, whole
        return
    # Gate and up rows alternate, so with two rows taken as one they lie side by side.
    shape = rows // len(leaves), whole.nbytes // (count * rows)
    paired = replace(whole, shape=(count, shape[0], shape[1] * len(leaves)))
    for number in range(count):
        for place, leaf in enumerate(leaves):
            own = f"{fused[1]}.{number}.{leaf}.{CODES if fused[3] == 'blocks' else EXPONENTS}"
            yield own, part_of(paired, (number, 0, place * shape[1]), shape)
