"""Run by a Python that has GPTQModel: `with_gptqmodel.py MODEL FOLDER OURS...`.

It quantizes MODEL into FOLDER in several ways, then saves beside those and ours the logits that its loader gives.
"""

import sys
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization import FORMAT, AWQConfig, GPTQConfig
from safetensors.torch import save_file

DYNAMIC = {r"+:.*\.0\.mlp\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.1\.self_attn\.o_proj": {}}
RECIPES = {
    "dynamic": (GPTQConfig, {"bits": 4, "dynamic": DYNAMIC}),
    "asymmetric-v1": (GPTQConfig, {"bits": 2, "sym": False}),
    "ordered-v2": (GPTQConfig, {"bits": 3, "sym": False, "desc_act": True, "format": FORMAT.GPTQ_V2}),
    "awq": (AWQConfig, {"bits": 4, "sym": False}),
}


def backend_for(name):
    return BACKEND.AWQ_TORCH if "awq" in name else BACKEND.GPTQ_TORCH


source, output, *ours = sys.argv[1:]
torch.manual_seed(0)
samples = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in torch.randint(3, 259, (4, 128))]
for name, (config, options) in RECIPES.items():
    model = GPTQModel.load(source, config(group_size=32, device="cpu", offload_to_disk=False, **options))
    model.quantize(samples, backend=backend_for(name))
    model.save(str(Path(output, name)))
for folder in (*(Path(output, name) for name in RECIPES), *map(Path, ours)):
    model = GPTQModel.load(str(folder), device="cpu", backend=backend_for(folder.name), dtype=torch.float16)
    tokens = torch.arange(3, 200, 4)
    with torch.no_grad():
        save_file({"tokens": tokens, "logits": model(tokens[None]).logits[0].float()}, folder / "own.logits")
