import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from quantui.core.scheme import BIT_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes


def random_codes(bits, *shape):
    return torch.randint(1 << bits, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("bits", BIT_WIDTHS)
@pytest.mark.parametrize("count", [1, 7, 10, 11, 32, 33, 96, 259])
def test_codes_form_a_little_endian_bit_stream(bits, count):
    codes = random_codes(bits, 3, count)
    words = pack_codes(codes, bits)
    assert words.shape == (3, -(-count * bits // 32))
    for row, packed in zip(codes.tolist(), words, strict=True):
        stream = sum(code << (index * bits) for index, code in enumerate(row))
        assert int.from_bytes(packed.numpy().tobytes(), "little") == stream
    assert torch.equal(unpack_codes(words, bits, count), codes)


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_packing_matches_the_compressed_tensors_library(bits):
    codes = random_codes(bits, 5, 96)
    signed = (codes.int() - (1 << bits - 1)).to(torch.int8)
    assert torch.equal(pack_codes(codes, bits), pack_to_int32(signed, bits))


def test_a_weight_is_scale_times_code_minus_zero():
    codes = torch.arange(64).remainder(16)[None]
    scales, zeros = torch.tensor([[0.5, -2.0]]), torch.tensor([[3, 15]])
    symmetric = QuantizedWeight.from_codes(IntScheme(4, 32), codes, scales, None).dequantize()
    shifted = QuantizedWeight.from_codes(IntScheme(4, 32, symmetric=False), codes, scales, zeros).dequantize()
    assert symmetric[0, [0, 15, 32, 63]].tolist() == [-4.0, 3.5, 16.0, -14.0]
    assert shifted[0, [0, 15, 32, 63]].tolist() == [-1.5, 6.0, 30.0, 0.0]
