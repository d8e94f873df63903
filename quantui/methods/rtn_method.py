"""RTN: each weight is rounded to its nearest level, with no calibration."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantui.methods.method import Cost, Method, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from quantui.methods.quantizer import Context, Quantizer


class Rtn(Method):
    name, label, calibrates = "rtn", "plain rounding", False
    only_rounds = True

    def quantizer(self, context: Context, batches: Sequence[Tensor]) -> Quantizer:
        from quantui.methods.quantizer import Quantizer

        return Quantizer(context)

    def cost(self, work: Workload) -> Cost:
        return Cost()
