"""torch's own int4 kernel, taken for each shape of layer on which it proves right and faster."""

import logging
from functools import partial

import torch
from torch import Tensor

from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.linear import Linear, Norm, TritonLinear, slabs
from quantui.backends.cuda.plain import gated
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.hardware.devices import describe_failure

log = logging.getLogger(__name__)

_INNER_TILES = 8  # Of 16 columns each. It gives the kernel its widest loads.
_TOLERANCE = 0.02
_WORTHWHILE = 0.95  # So that noise in the timing seldom changes the choice from one load to the next.


class Int4Linear:
    """The kernel takes a weight as `scale * (code - 8) + offset`, in bf16, with even columns in the high nibbles."""

    def __init__(self, source: TritonLinear) -> None:
        assert source.scheme is not None and source.scales is not None
        self._group, self._activation, self._bias = source.scheme.group_size, source.activation, source.bias
        pairs = source.words.new_empty(source.rows, source.columns // 2, dtype=torch.uint8)
        for rows in slabs(source.rows, source.columns):
            codes = source.codes(rows)
            pairs[rows] = codes[:, 0::2] << 4 | codes[:, 1::2]
        self._packed = torch._convert_weight_to_int4pack(pairs, _INNER_TILES)
        scales = source.scales.float()
        offsets = scales * (8 - (source.scheme.mid_code if source.zeros is None else source.zeros.float()))
        self._grids = torch.stack([scales.T, offsets.T], dim=-1).bfloat16().contiguous()

    @staticmethod
    def suits(source: TritonLinear) -> bool:
        if source.scheme is None or source.scales is None or source.scheme.bits > 4:
            return False
        exact = torch.equal(source.scales.bfloat16().float(), source.scales.float())
        return exact and source.rows % 8 == 0 and source.columns % (16 * _INNER_TILES) == 0

    def forward(self, inputs: Tensor, norm: Norm | None = None) -> Tensor:
        outputs = self._product(norm(inputs) if norm else inputs)
        if self._activation:
            return gated(self._activation, outputs[:, 0::2], outputs[:, 1::2]).bfloat16()
        return outputs.float()

    def add_to_residual(self, inputs: Tensor, hidden: Tensor, share: float = 1) -> None:
        hidden.add_(self._product(inputs), alpha=share)

    def _product(self, inputs: Tensor) -> Tensor:
        outputs = torch._weight_int4pack_mm(inputs.bfloat16().contiguous(), self._packed, self._group, self._grids)
        return outputs if self._bias is None else outputs + self._bias


class KernelChooser:
    """For one GPU. A layer keeps only its winner's layout, so the race is over a prompt and a reply of one length."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._torch_wins: dict[object, bool] = {}

    def __call__(self, linear: TritonLinear, norm: Norm | None) -> Linear:
        """`norm` comes before the layer. One with neither a norm nor a gate is timed adding to the residual stream."""
        if not Int4Linear.suits(linear):
            return linear
        kind = linear.rows, linear.columns, linear.scheme, linear.activation, norm is None
        if kind not in self._torch_wins:
            try:
                self._torch_wins[kind] = self._race(linear, norm)
            except Exception as error:  # The operators are private, and some builds of torch lack them.
                log.warning("Not using torch's int4 kernel. %s", describe_failure(error))
                self._torch_wins[kind] = False
        return Int4Linear(linear) if self._torch_wins[kind] else linear

    def _race(self, ours: TritonLinear, norm: Norm | None) -> bool:
        rivals: list[Linear] = [ours, Int4Linear(ours)]
        seconds = [0.0, 0.0]
        for tokens in (1, PROMPT_CHUNK):
            inputs = torch.randn(tokens, ours.columns, generator=torch.Generator().manual_seed(0)).to(ours.words.device)
            inputs = inputs if norm else inputs.bfloat16()
            results = []
            for number, linear in enumerate(rivals):
                hidden = inputs.new_zeros(tokens, ours.rows, dtype=torch.float32)
                call = (
                    partial(linear.forward, inputs, norm)
                    if norm or ours.activation
                    else partial(linear.add_to_residual, inputs, hidden)
                )
                outputs = call()
                results.append((hidden if outputs is None else outputs).to(torch.float32, copy=True))
                seconds[number] += self._recorder.seconds(call) / tokens
            if not (results[1] - results[0]).norm() <= _TOLERANCE * results[0].norm():
                raise ArithmeticError("Its results differ from the Triton kernel's.")
        log.debug("%d x %d: Triton %.3g s, torch %.3g s", ours.rows, ours.columns, *seconds)
        return seconds[1] < _WORTHWHILE * seconds[0]
