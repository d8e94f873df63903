"""GPTQ and AWQ tensors made and read a bit at a time, sharing no code with the product."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(values, bits):
    stream = np.unpackbits(values.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream.reshape(len(values), -1), axis=-1, bitorder="little").view("<i4"))


def unpack(words, bits):
    stream = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=-1, bitorder="little")
    return torch.from_numpy(stream.reshape(len(words), -1, bits).astype(np.int64) @ 2 ** np.arange(bits))


def awq_places(rows):
    return torch.arange(rows).view(-1, 8)[:, AWQ_ORDER].flatten()


def read_linear(tensors, module, layout, bits):
    scales = tensors[f"{module}.scales"].float()
    codes, zeros = tensors[f"{module}.qweight"], unpack(tensors[f"{module}.qzeros"], bits)
    if layout == "gemm":
        back = awq_places(scales.shape[1]).argsort()
        codes, zeros = unpack(codes, 4)[:, back], zeros[:, back]
        groups = torch.arange(len(codes)) // (len(codes) // len(scales))
    else:
        codes, zeros, groups = unpack(codes.T, bits).T, zeros + (layout == "gptq"), tensors[f"{module}.g_idx"].long()
    return ((codes - zeros[groups]) * scales[groups]).T


def random_linear(shape, layout, bits=4, group_size=32, symmetric=False, order=None, g_idx=True):
    """Returns the stored tensors by suffix, and the weight that they stand for."""
    rows, columns = shape
    groups = torch.arange(columns) // (group_size if group_size > 0 else columns)
    if order == "columns":
        groups = groups[torch.randperm(columns)]
    elif order == "groups":
        groups = groups.flip(0)
    codes = torch.randint(2**bits, (columns, rows))
    scales = (torch.randn(int(groups.max()) + 1, rows) * 0.1 / 2**bits).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    weight = ((codes - zeros[groups]) * scales.float()[groups]).T
    if layout == "gemm":
        places = awq_places(rows)
        return {"qweight": pack(codes[:, places], 4), "qzeros": pack(zeros[:, places], 4), "scales": scales}, weight
    stored_zeros = (zeros - int(layout == "gptq")) % 2**bits
    tensors = {"qweight": pack(codes.T.contiguous(), bits).T, "qzeros": pack(stored_zeros, bits), "scales": scales}
    return tensors | ({"g_idx": groups.int()} if g_idx else {}), weight


def save_encoded(source, folder, settings, encode):
    """Copies a model with each linear replaced by `encode(module, weight)`, and returns the values that they hold."""
    shutil.copytree(source, folder)
    tensors, weights = {}, {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, tensor in load_file(source / "model.safetensors").items():
            module = name.removesuffix(".weight")
            if module.endswith(("_proj", ".w1", ".w2", ".w3")) and (encoded := encode(module, tensor)):
                tensors |= {f"{module}.{leaf}": part.contiguous() for leaf, part in encoded[0].items()}
                weights[module] = encoded[1]
            else:
                tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return weights


def save_random(source, folder, settings, layout, **options):
    return save_encoded(source, folder, settings, lambda _, weight: random_linear(weight.shape, layout, **options))


def save_fp8(source, folder):
    """Blocks of 48 x 96 leave partial ones at the edges."""

    def encode(module, weight):
        rows, columns = weight.shape
        scales = 1e-3 * (1 + 9 * torch.rand(-(-rows // 48), -(-columns // 96)))
        spread = torch.kron(scales, torch.ones(48, 96))[:rows, :columns]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    return save_encoded(source, folder, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 96]}, encode)


def save_dense(source, folder, weights):
    """The float32 model that has these weights."""
    save_encoded(source, folder, None, lambda name, _: name in weights and ({"weight": weights[name]}, None))
    return folder
