"""Models too large to download: their plans from shapes alone, and one block at its real width.

python benchmarks/large_models.py plans                 needs a file system with sparse files
python benchmarks/large_models.py block [OPTION ...]    Qwen2-72B with one random block; `quantui quantize`'s options
"""

import json
import math
import re
import sys
import tempfile
from pathlib import Path

from measure import QUANTUI, Target, judge_targets, planned_job, print_table, run

QWEN2_72B = {
    "model_type": "qwen2",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 152064,
}
DEEPSEEK_V3 = {"model_type": "deepseek_v3"}  # transformers' defaults are its sizes.
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 128}
PLANS = {
    "Qwen2-72B": (QWEN2_72B, None, 37),
    "DeepSeek-V3, FP8": (DEEPSEEK_V3, FP8, 163),
    "DeepSeek-V3, auto-round int4": (DEEPSEEK_V3, AUTO_ROUND, 71),
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4}
Entries = dict[str, tuple[str, tuple[int, ...]]]


def float_shapes(settings: dict, folder: Path) -> dict[str, tuple[int, ...]]:
    """Saves the config. Experts are stored apart, as in the published checkpoints."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**settings, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {}
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        if tensor.ndim < 3:
            shapes[name] = tuple(tensor.shape)
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        shape = (tensor.shape[1] // len(parts), tensor.shape[2])
        shapes |= {f"{owner}.{number}.{part}.weight": shape for number in range(len(tensor)) for part in parts}
    return shapes


def stored(name: str, shape: tuple[int, ...], encoding: dict | None) -> Entries:
    if encoding is None or not re.search(r"_proj\w*\.weight$", name):
        return {name: ("BF16", shape)}
    (rows, columns), module = shape, name.removesuffix(".weight")
    if encoding is FP8:
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", (-(-rows // 128), columns // 128))}
    return {
        f"{module}.qweight": ("I32", (columns // 8, rows)),
        f"{module}.qzeros": ("I32", (columns // 128, rows // 8)),
        f"{module}.scales": ("F16", (columns // 128, rows)),
    }


def write_hollow(path: Path, entries: Entries) -> None:
    """A true header, then a hole where the values would be."""
    header, end = {}, 0
    for name, (dtype, shape) in entries.items():
        start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def save_hollow(folder: Path, settings: dict, encoding: dict | None, shards: int) -> None:
    tensors = [stored(name, shape, encoding) for name, shape in float_shapes(settings, folder).items()]
    places = {}
    for number in range(shards):
        some = tensors[number * len(tensors) // shards : (number + 1) * len(tensors) // shards]
        shard = f"model-{number + 1:05d}-of-{shards:05d}.safetensors"
        entries = {name: entry for each in some for name, entry in each.items()}
        write_hollow(folder / shard, entries)
        places |= dict.fromkeys(entries, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if encoding:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": encoding}))


def plans() -> None:
    rows = {}
    for name, model in PLANS.items():
        with tempfile.TemporaryDirectory() as folder:
            save_hollow(Path(folder), *model)
            planning = run([*QUANTUI, "plan", folder, "--json"])
        plan = planning.json()
        sizes = {key: plan[f"{key}_bytes"] / 1e9 for key in ("source", "output", "quantize_peak", "chat_peak")}
        rows[name] = {f"{key} GB": size for key, size in sizes.items()}
        rows[name] |= {"hours": plan["seconds"] / 3600, "seconds to plan": planning.seconds}
        print(name, *plan["notes"], *plan["problems"], sep="\n  ")
    print_table(rows)


def save_block(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer

    def values(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.ones(shape).bfloat16() if "norm" in name else torch.empty(shape).normal_(std=0.01).bfloat16()

    torch.manual_seed(0)
    shapes = float_shapes(QWEN2_72B | {"num_hidden_layers": 1}, folder)
    save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def block(options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak counts what its parent held when it forked.
        run([sys.executable, __file__, "save", Path(scratch, "source")])
        row = planned_job(Path(scratch, "source"), Path(scratch, "result"), options)
    print_table({"one block": row})
    judge_targets([Target("peak over the plan's", 1 / row["plan/peak"], 0.85, 1.15)])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plans"]:
            plans()
        case ["block", *options]:
            block(options)
        case ["save", folder]:
            save_block(Path(folder))
        case _:
            sys.exit(__doc__)
