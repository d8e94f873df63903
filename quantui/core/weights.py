"""The quantized weight that every method makes, every format stores and every backend runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantui.core.scheme import IntScheme


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack the last axis of uint8 codes into a little-endian bit stream, cut into int32 words."""
    count = codes.shape[-1]
    octets = pad(codes, (0, -count % 32)).unflatten(-1, (-1, 8))  # Eight codes fill exactly `bits` bytes.
    stream = octets.new_zeros(*octets.shape[:-1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stream[..., byte] |= octets[..., index] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= octets[..., index] >> (8 - shift)
    return stream.flatten(-2).view(torch.int32)[..., : -(-count * bits // 32)].contiguous()


def unpack_codes(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each stream that `pack_codes` made, as uint8."""
    stream = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits == 0:  # No code spans two bytes.
        shifted = torch.stack([stream >> shift for shift in range(0, 8, bits)], -1)
        return shifted.flatten(-2)[..., :count] & ((1 << bits) - 1)
    stream = pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    octets = stream.new_empty(*stream.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        octets[..., index] = stream[..., byte] >> shift
        if shift + bits > 8:
            octets[..., index] |= stream[..., byte + 1] << (8 - shift)
    return octets.flatten(-2)[..., :count] & ((1 << bits) - 1)


@dataclass(frozen=True)
class QuantizedWeight:
    """A [rows, columns] matrix worth `scale * (code - zero)`, with a scale and a zero per group of columns."""

    scheme: IntScheme
    packed: Tensor
    """int32 [rows, columns * bits / 32]."""
    scales: Tensor
    """float32 [rows, groups]. They may be negative."""
    zeros: Tensor | None = None
    """uint8 [rows, groups]; None when symmetric, where every zero is `scheme.mid_code`."""

    @classmethod
    def from_codes(cls, scheme: IntScheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> "QuantizedWeight":
        return cls(
            scheme,
            pack_codes(codes.to(torch.uint8).contiguous(), scheme.bits),
            scales.float().contiguous(),
            None if scheme.symmetric or zeros is None else zeros.to(torch.uint8).contiguous(),
        )

    @classmethod
    def stack_rows(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        zeros = [part.zeros for part in parts if part.zeros is not None]
        packed, scales = torch.cat([part.packed for part in parts]), torch.cat([part.scales for part in parts])
        return cls(parts[0].scheme, packed, scales, torch.cat(zeros) if zeros else None)

    def take_rows(self, rows: Tensor | slice) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return QuantizedWeight(self.scheme, self.packed[rows], self.scales[rows], zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.shape[0], self.scales.shape[1] * self.scheme.group_size

    def zero_points(self) -> Tensor:
        """uint8 [rows, groups], for a symmetric weight too."""
        if self.zeros is None:
            return torch.full_like(self.scales, self.scheme.mid_code, dtype=torch.uint8)
        return self.zeros

    def recast(self, scheme: IntScheme) -> "QuantizedWeight":
        """The same codes and values under a scheme that holds this one."""
        if not scheme.holds(self.scheme):
            raise ValueError(f"Weights that are {self.scheme} cannot become {scheme}.")
        repeats = self.scheme.group_size // scheme.group_size
        zeros = None if scheme.symmetric else self.zero_points().repeat_interleave(repeats, 1)
        return QuantizedWeight(scheme, self.packed, self.scales.repeat_interleave(repeats, 1), zeros)

    def codes(self) -> Tensor:
        return unpack_codes(self.packed, self.scheme.bits, self.shape[1])

    def dequantize(self, out: Tensor | None = None) -> Tensor:
        """The float32 matrix, written into `out` if there is one."""
        dense = self.codes().float() if out is None else out.copy_(self.codes())
        groups = dense.unflatten(1, (-1, self.scheme.group_size))
        groups -= self.scheme.mid_code if self.zeros is None else self.zeros[..., None]
        groups *= self.scales[..., None]
        return dense


def rows_of(table: QuantizedWeight | Tensor, rows: Tensor | slice) -> Tensor:
    """In float32, for indices of any shape."""
    if isinstance(table, Tensor):
        return table[rows].float()
    if isinstance(rows, slice):
        return table.take_rows(rows).dequantize()
    return table.take_rows(rows.flatten()).dequantize().unflatten(0, rows.shape)
