"""What each of llama.cpp's names stands for, beside llama-quantize itself."""

import math
import os
import re
import subprocess
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from quantui.formats.gguf.mixes import USUAL_NAMES, usual_types
from tests.formats.gguf_cases import program

HEEDS_IMPORTANCE = ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_XXS")


def layout(blocks, width, kv_heads, *, tied=False, experts=0, inner=512, in_block=None, **others):
    """Only names and shapes decide a type, so one architecture can stand for the tensors of any."""
    stack, ending = ((experts,), "_exps") if experts else ((), "")
    block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (64, width)) | {"attn_norm": (width,)}
    block |= {
        f"ffn_{name}{ending}": (*stack, 32, inner if name == "down" else width) for name in ("gate", "up", "down")
    }
    block |= ({"ffn_gate_inp": (experts, width)} if experts else {}) | (in_block or {})
    shapes = dict.fromkeys(("token_embd", "output")[: 2 - tied], (96, width)) | others
    shapes |= {f"blk.{index}.{name}": shape for index in range(blocks) for name, shape in block.items()}
    settings = {"block_count": blocks, "attention.head_count": 8, "attention.head_count_kv": kv_heads}
    settings |= {"expert_count": experts, "expert_used_count": min(experts, 2), "context_length": 64}
    settings |= {"embedding_length": width, "feed_forward_length": inner, "vocab_size": 96}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | {"blk.0.ffn_up_exps.bias": (4, 256)}
    return SimpleNamespace(name="llama", settings=settings, shapes=shapes)


SHARED = {"ffn_down_shexp": (32, 256), "ffn_up_shexp": (32, 256), "ffn_gate_inp_shexp": (1, 256)}
HYBRID = {"attn_qkv": (64, 256), "attn_gate": (64, 256), "attn_kv_b": (64, 256), "attn_k_b": (4, 64, 128)}
HYBRID |= {"ssm_conv1d": (64, 4), "shortconv.conv": (64, 3), "ssm_alpha": (8, 256), "attn_q_a": (64, 256)}
PER_LAYER = {"per_layer_token_embd": (96, 512), "per_layer_model_proj": (64, 256)}
LAYOUTS = {
    "dense": layout(18, 256, 4),
    "narrow, tied and grouped": layout(9, 288, 2, tied=True, inner=352),
    "narrow": layout(9, 288, 8),
    "eight experts": layout(17, 256, 4, experts=8),
    "shared experts": layout(17, 256, 8, experts=4, in_block=SHARED),
    "hybrid": layout(9, 256, 2, tied=True, in_block=HYBRID, **PER_LAYER),
    "70B": layout(80, 256, 4),
}


def write(writer, path):
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    return path


def without_weights(model, path):
    """As the converter's F16 file, with a hole for its tensors."""
    writer, total = gguf.GGUFWriter(None, model.name), 0
    for key, value in model.settings.items():
        writer.add_uint32(f"{model.name}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, shape in model.shapes.items():
        exact = len(shape) == 1 or re.search(r"gate_inp|conv|bias", name)
        dtype = np.dtype(np.float32 if exact else np.float16)
        writer.add_tensor_info(name, shape, dtype, size := math.prod(shape) * dtype.itemsize)
        total += size + 32
    write(writer, path)
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)
    return path


@pytest.fixture(scope="module")
def importance(tmp_path_factory):
    writer = gguf.GGUFWriter(None, "imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    for key in ("chunk_count", "chunk_size"):
        writer.add_uint32(f"imatrix.{key}", 1)
    writer.add_tensor("blk.0.attn_q.weight.in_sum2", np.ones((1, 256), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.counts", np.ones((1, 1), np.float32))
    path = write(writer, tmp_path_factory.mktemp("importance") / "imatrix.gguf")
    writer.write_tensors_to_file()
    writer.close()
    return path


def chosen_by_llama_quantize(path, name, *options):
    command = [program("llama-quantize", "QUANTUI_TEST_LLAMA"), "--dry-run", *options, path, name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = .*?(?:\((\w+)\))?$", done.stderr, re.MULTILINE)
    return {tensor: (new or old).upper() for tensor, old, new in lines}


@pytest.mark.parametrize("case", LAYOUTS)
def test_each_tensor_has_the_type_that_llama_quantize_gives_it(case, importance, tmp_path):
    model = LAYOUTS[case]
    path = without_weights(model, tmp_path / "f16.gguf")

    def size(types):
        sizes = {tensor: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]] for tensor, kind in types.items()}
        return sum(math.prod(model.shapes[tensor]) // count * nbytes for tensor, (count, nbytes) in sizes.items())

    for name in USUAL_NAMES:
        ours, ways = usual_types(name, model), [(), ("--imatrix", importance)][: 1 + (name in HEEDS_IMPORTANCE)]
        theirs = [chosen_by_llama_quantize(path, name, *options) for options in ways]
        assert ours in theirs, (name, sorted(theirs[0].items() - ours.items())[:5])
        assert size(ours) == min(map(size, theirs)), name
