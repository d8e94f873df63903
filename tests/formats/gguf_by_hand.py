"""GGUF files as other tools make them, or as damage leaves them, written by the `gguf` package."""

import functools

import gguf
import numpy as np

QUANTIZED_TYPES = [
    kind for kind, (size, _) in gguf.GGML_QUANT_SIZES.items() if size > 1 and hasattr(gguf.quants, kind.name)
]


def contents(file):
    """Each key's value and types, and each tensor's data and type."""
    reader = gguf.GGUFReader(file)
    keys = {name: (field.contents(), *field.types) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    if keys.get("tokenizer.ggml.merges", [None])[0] == []:
        keys["tokenizer.ggml.merges"] = ["a b"], gguf.GGUFValueType.ARRAY  # The package cannot write an empty list.
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write(file, keys, tensors, **options):
    """An entry of None is left out."""
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(file, keys["general.architecture"][0], **options)
    for name, entry in keys.items():
        if entry is not None and name != "general.architecture":
            writer.add_key_value(name, *entry)
    for name, entry in tensors.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def text(value):
    return value, gguf.GGUFValueType.STRING


def number(value):
    return value, gguf.GGUFValueType.FLOAT32 if isinstance(value, float) else gguf.GGUFValueType.UINT32


@functools.cache
def _plausible_blocks(kind):
    blocks = np.random.default_rng(0).integers(0, 256, (2000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind.name == "NVFP4":  # All four of its scales must be small.
        blocks[:, :4] &= 15
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    return blocks[(largest > 0.02) & (largest < 0.2)]


def random_blocks(kind, rows, columns, seed=0):
    """A matrix of any type, even one that the package cannot encode."""
    blocks, count = _plausible_blocks(kind), columns // gguf.GGML_QUANT_SIZES[kind][0]
    return blocks[np.random.default_rng(seed).integers(0, len(blocks), (rows, count))].reshape(rows, -1), kind
