"""Models of real sizes, in sparse files of zeros that take no room."""

import json
import math
import struct

from quantui.models.families.llama import describe


def config(model_type, blocks, hidden, intermediate, heads, vocab):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 32_768}
    return {"model_type": model_type, "num_hidden_layers": blocks, **sizes, **attention}


LLAMA_8B = config("llama", 32, 4096, 14_336, 32, 128_256)
MIXTRAL = config("mixtral", 32, 4096, 14_336, 32, 32_000)
QWEN_72B = config("qwen2", 80, 8192, 29_568, 64, 152_064)


def save_hollow_model(folder, settings, scheme=None):
    model = describe(settings)
    shapes = {f"{name}.weight": (model.vocab, model.hidden) for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = (model.hidden,)
    for block in range(model.blocks):
        shapes |= {
            f"model.layers.{block}.{name}_layernorm.weight": (model.hidden,) for name in ("input", "post_attention")
        }
        if model.experts:
            shapes[f"model.layers.{block}.block_sparse_moe.gate.weight"] = model.experts.count, model.hidden
    for name, (rows, columns) in model.linear_shapes().items():
        if scheme:
            shapes[f"{name}.weight_packed"] = rows, columns * scheme.bits // 32
            shapes[f"{name}.weight_scale"] = rows, columns // scheme.group_size
        else:
            shapes[f"{name}.weight"] = rows, columns
        if model.model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
            shapes[f"{name}.bias"] = (rows,)
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, size = ("I32", 4) if name.endswith("packed") else ("BF16", 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    if scheme:
        weights = {"num_bits": scheme.bits, "group_size": scheme.group_size, "strategy": "group", "symmetric": True}
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        kind = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
        settings = settings | {"quantization_config": kind | {"config_groups": groups}}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
