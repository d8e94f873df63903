"""Every GGUF type on every path, against the `gguf` package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from quantui.backends.kernels import Kernels
from quantui.backends.packing import NotFiniteError, Packer
from quantui.core.ggml_types import ggml_scheme
from quantui.core.scheme import STORED_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.models.running_types import NATIVE_BLOCK_BYTES, native_bytes
from tests.formats.gguf_by_hand import QUANTIZED_TYPES
from tests.kernels.paths import BASELINE, TESTED_PATHS, library_for
from tests.kernels.test_linear import assert_product, random_weight, rounded_to_int8

every_type = pytest.mark.parametrize("kind", QUANTIZED_TYPES, ids=lambda kind: kind.name)


def kernels_of(path):
    return Kernels(library_for(path), path, threads=3)


def decoded(blocks, kind):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks, kind))


def as_weight(blocks, kind):
    return QuantizedWeight.from_blocks(ggml_scheme(kind.name), torch.from_numpy(blocks))


def any_blocks(kind, rows, columns, seed=0):
    """Of any bytes that give weights well within float32's range."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // size
    blocks = np.random.default_rng(seed).integers(0, 256, (3 * count + 20, block_bytes), np.uint8)
    largest = decoded(blocks, kind).abs().amax(-1)
    return blocks[((largest > 1e-20) & (largest < 1e20)).numpy()][:count].reshape(rows, -1)


def rows_from(kernels, table, first, rows, columns):
    found = torch.empty(rows, columns)
    kernels.call("read_floats", table, first * columns, found.numel(), found.data_ptr())
    return found


def check_products(kernels, kind, shapes, seed):
    packer, size = Packer(kernels), gguf.GGML_QUANT_SIZES[kind][0]
    torch.manual_seed(seed)
    for tokens, rows, columns in shapes:
        blocks, bias, inputs = any_blocks(kind, rows, columns, seed), torch.randn(rows), torch.randn(tokens, columns)
        matrix, weight = packer.matrix(as_weight(blocks, kind), bias), decoded(blocks, kind)
        found = kernels.linear(matrix, inputs)
        bound = 2 * weight.abs().unflatten(1, (-1, size)).amax(-1).repeat_interleave(size, 1)
        assert_product(found, rounded_to_int8(inputs, 64 if kind.name[:2] == "TQ" else 32), weight, bias, bound)
        for count in range(1, 6):
            assert torch.equal(found[-count:], kernels.linear(matrix, inputs[-count:]))


def test_the_kernels_know_every_type_that_is_read():
    assert {kind.name for kind in QUANTIZED_TYPES} == set(NATIVE_BLOCK_BYTES)


@pytest.mark.parametrize("path", TESTED_PATHS)
def test_products_match_float_maths_in_any_batch(path):
    for kind in QUANTIZED_TYPES:
        check_products(kernels_of(path), kind, [(7, 17, 512)], seed=0)


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("path", TESTED_PATHS)
def test_products_of_many_shapes(path, kind):
    random, size = np.random.default_rng(kind), gguf.GGML_QUANT_SIZES[kind][0]
    shapes = [
        (random.integers(1, 20), random.integers(1, 100), size * random.integers(1, 1536 // size)) for _ in range(4)
    ]
    check_products(kernels_of(path), kind, [(184, 5, 256), (3, 33, 1280), *shapes], seed=1)


@every_type
def test_extreme_activations_do_not_saturate(kind):
    """Bytes that are all alike give rows of one code, and among them are the extremes."""
    kernels, (size, block_bytes) = kernels_of(BASELINE), gguf.GGML_QUANT_SIZES[kind]
    blocks = np.arange(256, dtype=np.uint8).repeat(block_bytes).reshape(256, -1)
    blocks[:, {"Q2_K": 83, "Q3_K": 109, "Q6_K": 209, "TQ1_0": 53, "TQ2_0": 65}.get(kind.name, 1)] = 0x3C
    largest = decoded(blocks, kind).abs().amax(-1)
    blocks = blocks[((largest > 1e-20) & (largest < 1e20)).numpy()]
    weight, packer, inputs = decoded(blocks, kind), Packer(kernels), torch.tensor([[127.0], [-127.0]]).expand(2, size)
    matrix, bound = packer.matrix(as_weight(blocks, kind)), 16 * weight.abs().amax(-1, keepdim=True).expand_as(weight)
    for some in (inputs, inputs[:1], inputs[1:]):
        assert_product(kernels.linear(matrix, some), some, weight, 0.0, bound)


@every_type
def test_a_table_gives_the_exact_weights_from_memory_or_a_file(kind, tmp_path):
    kernels, blocks = kernels_of(BASELINE), any_blocks(kind, 9, 4352)
    (file := tmp_path / "table").write_bytes(b"odd" + blocks.tobytes())
    packer, weight = Packer(kernels), as_weight(blocks, kind)
    for table in (packer.table(weight), packer.table(weight, (file, 3))):
        assert torch.equal(rows_from(kernels, table, 1, 8, 4352), decoded(blocks, kind)[1:])
    assert rows_from(kernels, table, 9, 1, 4352).isnan().all()


@pytest.mark.parametrize("bits", STORED_WIDTHS)
def test_a_table_of_integers_gives_the_exact_weights(bits):
    packer = Packer(kernels := kernels_of(BASELINE))
    for symmetric in (True, False):
        weight = random_weight(IntScheme(bits, 64, symmetric), 5, 192)
        assert torch.equal(rows_from(kernels, packer.table(weight), 2, 3, 192), weight.dequantize()[2:])


@every_type
def test_the_plan_knows_what_a_type_takes(kind):
    packer = Packer(kernels := kernels_of(BASELINE))
    matrix = packer.matrix(as_weight(any_blocks(kind, 32, 512), kind))
    assert kernels.library.quantui_matrix_bytes(matrix) == native_bytes(kind.name, 32 * 512)


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED_TYPES if kind.name != "NVFP4"], ids=lambda kind: kind.name)
def test_a_scale_that_is_not_a_number_is_found(kind):
    packer, blocks = Packer(kernels_of(BASELINE)), any_blocks(kind, 40, 256)
    blocks[37] = 255
    with pytest.raises(NotFiniteError):
        packer.matrix(as_weight(blocks, kind))
    with pytest.raises(NotFiniteError):
        basis = torch.zeros(256), torch.ones(256)
        packer._pack_head(packer.table(as_weight(blocks, kind)), 40, IntScheme(4, 32), *basis, packer._take)


def test_partial_blocks_never_reach_native_code():
    kind = gguf.GGMLQuantizationType.Q4_K
    with pytest.raises(ValueError, match="not rows of Q4_K blocks"):
        Packer(kernels_of(BASELINE)).matrix(as_weight(any_blocks(kind, 2, 512)[:, :200], kind))
