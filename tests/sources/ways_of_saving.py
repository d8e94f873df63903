"""Each function turns a tiny model's folder into one that transformers also loads, saved in another way."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

WAYS = {}
"""Each one's function, with the family and the settings of the model that it starts from."""
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def way(family="llama", **settings):
    def add(function):
        WAYS[function.__name__] = function, family, settings
        return function

    return add


def configure(folder, *left_out, file="config.json", **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / file).write_text(json.dumps({key: value for key, value in config.items() if key not in left_out}))


def take(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (folder / SINGLE).unlink()
    return tensors


def in_memory(folder):
    """Like `take`, but under the names and in the layouts that the loaded model has."""
    tensors = {name: each.clone() for name, each in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()}
    (folder / SINGLE).unlink()
    return tensors


def put(folder, tensors, file=SINGLE, **metadata):
    (folder / file).parent.mkdir(exist_ok=True)
    if file.endswith(".bin"):
        return torch.save(tensors, folder / file)
    return save_file({name: each.clone() for name, each in tensors.items()}, folder / file, {"format": "pt"} | metadata)


def put_shards(folder, shards, index=INDEX, **listed):
    for file, tensors in shards.items():
        put(folder, tensors, file)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places | listed}))


def halves(tensors):
    names = list(tensors)
    return [{name: tensors[name] for name in names[start::2]} for start in range(2)]


def stale(tensors):
    return {name: tensor.flip(0) for name, tensor in tensors.items()}


@way()
def one_file_beside_stale_shards_and_a_bin(folder):
    old = stale(load_file(folder / SINGLE))
    put(folder, old, "pytorch_model.bin")
    put_shards(folder, {"model-00001-of-00001.safetensors": old})


@way()
def weights_that_the_config_names(folder):
    tensors = take(folder)
    put(folder, stale(tensors))
    put(folder, tensors, "best/tuned.safetensors")
    configure(folder, transformers_weights="best/tuned.safetensors")


@way()
def shards_in_subfolders_under_an_index_that_the_config_names(folder):
    shards = dict(zip(("a/part.safetensors", "./b/part.safetensors"), halves(take(folder)), strict=True))
    put_shards(folder, shards, "own.safetensors.index.json")
    configure(folder, transformers_weights="own.safetensors.index.json")


@way()
def an_index_that_disagrees_with_its_shards(folder):
    tensors = take(folder)
    first, second = halves(tensors)
    shards = {"1.safetensors": stale(second) | first, "2.safetensors": second}
    put_shards(folder, shards, **dict.fromkeys([*list(second)[1:], "model.gone.weight"], "1.safetensors"))


@way("qwen3_moe", **EXPERTS)
def a_share_from_each_process(folder):
    tensors = in_memory(folder)
    for rank in range(2):
        shares = {name: tensor.chunk(2)[rank] for name, tensor in tensors.items()}
        corners = {name: [rank * -(-len(each) // 2)] + [0] * (each.ndim - 1) for name, each in tensors.items()}
        places = json.dumps({name: {"saved_offsets": corner} for name, corner in corners.items()})
        put(folder, shares, f"shard-0000{rank + 1}-model-00001-of-00001.safetensors", DCP_SHARDING_INFO=places)


@way()
def an_adapter_beside_its_base(folder):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora)
    model.peft_config["default"].base_model_name_or_path = "./gone"
    model.save_pretrained(folder, save_embedding_layers=False)


@way("qwen2", **TIED)
def a_base_model_without_the_prefix(folder):
    put(folder, {name.removeprefix("model."): each for name, each in take(folder).items()}, "pytorch_model.bin")
    configure(folder, architectures=["Qwen2Model"])


@way("gpt2", **TIED)
def a_surveyed_base_model_with_old_masks(folder):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(), "h.0.attn.masked_bias": torch.tensor(-1e9).half()}
    put(folder, {name.removeprefix("transformer."): tensor for name, tensor in take(folder).items()} | masks)
    configure(folder, "tie_word_embeddings", architectures=["GPT2Model"])


@way()
def a_wrapped_model_with_old_buffers(folder):
    tensors = {f"model.{name}": tensor for name, tensor in take(folder).items()}
    put(folder, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.full((16,), torch.nan)})


@way("mixtral", num_local_experts=4, intermediate_size=64)
def fused_experts(folder):
    put(folder, in_memory(folder))


@way()
def tied_by_label_with_another_head(folder):
    configure(folder, **TIED)


@way("granite")
def surveyed_and_tied_by_label_with_another_head(folder):
    configure(folder, **TIED)


@way(**TIED)
def tied_with_only_the_head(folder):
    put(folder, {name.replace(TABLE, HEAD): tensor for name, tensor in take(folder).items()})


@way(**TIED)
def untied_by_label_with_one_shared_tensor(folder):
    tensors = take(folder)
    put(folder, tensors | {HEAD: tensors[TABLE]}, "pytorch_model.bin")
    configure(folder, tie_word_embeddings=False)


@way()
def mixed_types_under_a_wrong_label(folder):
    types = (torch.float32, torch.bfloat16, torch.float64, torch.float16)
    put(folder, {name: each.to(types[at % 4]) for at, (name, each) in enumerate(take(folder).items())})
    configure(folder, "dtype", torch_dtype="float16")


@way(attention_bias=True, mlp_bias=True)
def biases_that_are_not_declared(folder):
    configure(folder, "attention_bias")


@way(attention_bias=True)
def biases_that_are_not_stored(folder):
    put(folder, {name: tensor for name, tensor in take(folder).items() if "o_proj.bias" not in name})


@way("mixtral", num_local_experts=8, intermediate_size=32)
def defaults_left_out(folder):
    configure(folder, "num_local_experts", "num_experts_per_tok", "rope_parameters", "rms_norm_eps", head_dim=None)


@way("mistral", sliding_window=5)
def a_window_in_some_blocks(folder):
    configure(folder, layer_types=["sliding_attention", "full_attention"])


@way()
def a_config_for_each_version(folder):
    configure(folder, file="config.4.0.0.json", rope_parameters=None, rope_theta=50.0)
    shutil.copy(folder / "config.json", folder / "config.99.0.0.json")
    configure(folder, configuration_files=["config.99.0.0.json", "config.4.0.0.json"])
