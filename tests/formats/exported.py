"""What a result's card claims, and what transformers makes of the result."""

import json
import re

import torch

from tests.models.tiny_configs import auto_class

TOKENS = torch.arange(3, 200, 4)
PLAINLY = {"method": "rtn", "report": False, "group_size": 32, "samples": 2, "length": 64}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def claimed(folder):
    return re.search(r"^For QuantUI(.*)\.$", (folder / "README.md").read_text(), re.MULTILINE)[1].split(", ")[1:]


@torch.no_grad()
def logits_in_transformers(folder, dtype=torch.float32, **options):
    kind = auto_class(config_of(folder)["model_type"])
    model, loading = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not any(loading.values()), (folder.name, loading)
    return model(input_ids=TOKENS[None], use_cache=False).logits[0].float()


def error(found, wanted):
    return float((found - wanted[:, : found.shape[1]]).norm() / wanted.norm())
