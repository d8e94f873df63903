"""Each family's vision tower and projector, as llama.cpp's mtmd must be told of them.

A description takes the model's config and its image processor's, and raises `Unsupported` for what mtmd would run
wrongly. In a tensor's name, `tower.` stands for whichever prefix a checkpoint gives the tower.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Config = Mapping[str, Any]
_TANH_GELU = "gelu_pytorch_tanh"
_COLOURS = 3
_SIGLIP: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_SIGLIP |= {"image_size": 224, "patch_size": 16, "hidden_act": _TANH_GELU, "layer_norm_eps": 1e-6}
_IDEFICS3 = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_QWEN: dict[str, Any] = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16}
_QWEN |= {"hidden_act": _TANH_GELU, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
_GEMMA4: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
}
_GEMMA4 |= {"num_key_value_heads": 12, "head_dim": 64, "hidden_activation": _TANH_GELU, "rms_norm_eps": 1e-6}
_GEMMA4 |= {"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240}
_GEMMA4 |= {"use_clipped_linears": False, "standardize": False}


class Unsupported(Exception):
    """Why a tower is left out."""


class TowerTensor(NamedTuple):
    source: str
    shape: tuple[int, ...]
    """In the source."""
    kind: str = ""
    """Its type, where mtmd needs a certain one."""
    change: Callable[[Tensor], Tensor] | None = None
    changed_shape: tuple[int, ...] | None = None
    restore: Callable[..., Tensor] | None = None
    """Undoes `change`, from all the file's tensors that have this source."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.changed_shape or self.shape


@dataclass(frozen=True)
class Tower:
    keys: dict[str, Any]
    """Without `clip.` before them."""
    tensors: dict[str, TowerTensor]
    """By their names in the file."""
    in_ollama: bool = True
    """Otherwise Ollama refuses the whole model if it is given the file."""


class TowerFamily(NamedTuple):
    describe: Callable[[Config, Config, Config, int], Tower]
    """Takes the vision config, the whole config, the image processor's and the language model's width."""
    defaults: Config
    """transformers' own, for the vision config."""


def _idefics3(vision: Config, config: Config, images: Config, output: int) -> Tower:
    keys, tensors = _siglip(vision, images)
    merged = config.get("scale_factor", 2)
    longest = (images.get("size") or {}).get("longest_edge", vision["image_size"])
    keys |= {"projector_type": "idefics3", "vision.projector.scale_factor": merged}
    keys["vision.preproc_image_size"] = longest
    shape = (output, vision["hidden_size"] * merged**2)
    tensors["mm.model.fc.weight"] = TowerTensor("connector.modality_projection.proj.weight", shape)
    return Tower(keys, tensors)


def _gemma3(vision: Config, config: Config, images: Config, output: int) -> Tower:
    if vision.get("model_type", "siglip_vision_model") != "siglip_vision_model":
        raise Unsupported("it is not SigLIP")
    keys, tensors = _siglip(vision, images)
    width, side = vision["hidden_size"], math.isqrt(config.get("mm_tokens_per_image", 256))
    keys["projector_type"] = "gemma3"
    keys["vision.projector.scale_factor"] = vision["image_size"] // vision["patch_size"] // side
    own = "multi_modal_projector.mm_"
    # mtmd transposes it, which not every backend can do in bf16.
    tensors["mm.input_projection.weight"] = TowerTensor(f"{own}input_projection_weight", (width, output), "F16")
    tensors["mm.soft_emb_norm.weight"] = TowerTensor(
        f"{own}soft_emb_norm.weight", (width,), change=lambda norm: norm + 1, restore=lambda norm: norm - 1
    )
    return Tower(keys, tensors)


def _siglip(vision: Config, images: Config) -> tuple[dict[str, Any], dict[str, TowerTensor]]:
    _require(vision, hidden_act=_TANH_GELU)
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    keys = _keys(vision, images, vision["num_hidden_layers"], vision["num_attention_heads"], vision["layer_norm_eps"])
    keys["vision.image_size"] = vision["image_size"]
    modules = {f"attn_{part}": (f"self_attn.{part}_proj", width, width) for part in "qkv"}
    modules |= {"attn_out": ("self_attn.out_proj", width, width)}
    modules |= {"ffn_up": ("mlp.fc1", inner, width), "ffn_down": ("mlp.fc2", width, inner)}
    tensors = _with_bias("v.patch_embd", "tower.embeddings.patch_embedding", width, _COLOURS, patch, patch, kind="F32")
    places = (vision["image_size"] // patch) ** 2
    tensors["v.position_embd.weight"] = TowerTensor(
        "tower.embeddings.position_embedding.weight", (places, width), "F32"
    )
    for block in range(vision["num_hidden_layers"]):
        theirs, ours = f"v.blk.{block}", f"tower.encoder.layers.{block}"
        for name, (module, rows, columns) in modules.items():
            tensors |= _with_bias(f"{theirs}.{name}", f"{ours}.{module}", rows, columns)
        for number in (1, 2):
            tensors |= _with_bias(f"{theirs}.ln{number}", f"{ours}.layer_norm{number}", width)
    return keys, tensors | _with_bias("v.post_ln", "tower.post_layernorm", width)


def _qwen3_5(vision: Config, config: Config, images: Config, output: int) -> Tower:
    _require(vision, hidden_act=_TANH_GELU, spatial_merge_size=2, temporal_patch_size=2)
    _require(vision.get("rope_parameters") or {}, rope_theta=10_000)
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    depth, places = vision["depth"], vision["num_position_embeddings"]
    keys = _keys(vision, images, depth, vision["num_heads"], 1e-6)
    keys |= {"projector_type": "qwen3vl_merger", "vision.image_size": math.isqrt(places) * patch}
    keys |= {"vision.spatial_merge_size": 2, "vision.is_deepstack_layers": [False] * depth}

    def frame(number: int) -> TowerTensor:
        """ggml has no convolution over time, so it adds up one for each of two frames."""
        whole, one = (width, _COLOURS, 2, patch, patch), (width, _COLOURS, patch, patch)
        return TowerTensor("tower.patch_embed.proj.weight", whole, "F32", lambda both: both[:, :, number], one, joined)

    def joined(first: Tensor, second: Tensor) -> Tensor:
        import torch  # The plan imports this file.

        return torch.stack([first, second], 2)

    tensors = {"v.patch_embd.weight": frame(0), "v.patch_embd.weight.1": frame(1)}
    tensors["v.patch_embd.bias"] = TowerTensor("tower.patch_embed.proj.bias", (width,))
    tensors["v.position_embd.weight"] = TowerTensor("tower.pos_embed.weight", (places, width), "F32")
    modules = {"attn_qkv": ("attn.qkv", 3 * width, width), "attn_out": ("attn.proj", width, width)}
    modules |= {"ffn_up": ("mlp.linear_fc1", inner, width), "ffn_down": ("mlp.linear_fc2", width, inner)}
    for block in range(depth):
        theirs, ours = f"v.blk.{block}", f"tower.blocks.{block}"
        for name, (module, rows, columns) in modules.items():
            tensors |= _with_bias(f"{theirs}.{name}", f"{ours}.{module}", rows, columns)
        for number in (1, 2):
            tensors |= _with_bias(f"{theirs}.ln{number}", f"{ours}.norm{number}", width)
    tensors |= _with_bias("v.post_ln", "tower.merger.norm", width)
    tensors |= _with_bias("mm.0", "tower.merger.linear_fc1", 4 * width, 4 * width)
    tensors |= _with_bias("mm.2", "tower.merger.linear_fc2", output, 4 * width)
    return Tower(keys, tensors, in_ollama=False)


def _gemma4(vision: Config, config: Config, images: Config, output: int) -> Tower:
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    heads, depth = vision["num_attention_heads"], vision["num_hidden_layers"]
    _require(vision, hidden_activation=_TANH_GELU, num_key_value_heads=heads, head_dim=width // heads)
    _require(vision.get("rope_parameters") or {}, rope_theta=100)
    keys = _keys(vision, {"do_normalize": False, **images}, depth, heads, vision["rms_norm_eps"])
    keys |= {"vision.projector_type": "gemma4v", "vision.projector.scale_factor": vision["pooling_kernel_size"]}
    keys["vision.image_size"] = 224  # mtmd needs the key, though a picture may have any size.

    def as_convolution(linear: Tensor) -> Tensor:
        return linear.unflatten(1, (patch, patch, _COLOURS)).permute(0, 3, 1, 2)

    def as_linear(convolution: Tensor) -> Tensor:
        return convolution.permute(0, 2, 3, 1).flatten(1)

    own, kernel = "tower.patch_embedder", (width, _COLOURS, patch, patch)
    linear, table = (width, _COLOURS * patch**2), (2, vision["position_embedding_size"], width)
    tensors = {
        "v.patch_embd.weight": TowerTensor(
            f"{own}.input_proj.weight", linear, "F32", as_convolution, kernel, as_linear
        ),
        "v.position_embd.weight": TowerTensor(f"{own}.position_embedding_table", table, "F32"),
        "mm.input_projection.weight": TowerTensor("embed_vision.embedding_projection.weight", (output, width)),
    }
    if vision["standardize"]:
        tensors |= {f"v.std_{part}": TowerTensor(f"tower.std_{part}", (width,)) for part in ("bias", "scale")}
    linears = {f"attn_{part}": (f"self_attn.{part[0]}_proj", (width, width)) for part in ("q", "k", "v", "out")}
    linears |= {f"ffn_{part}": (f"mlp.{part}_proj", (inner, width)) for part in ("gate", "up")}
    linears["ffn_down"] = "mlp.down_proj", (width, inner)
    norms = {"ln1": "input", "attn_post_norm": "post_attention", "ln2": "pre_feedforward"}
    norms["ffn_post_norm"] = "post_feedforward"
    bounds = ("input_min", "input_max", "output_min", "output_max") if vision["use_clipped_linears"] else ()
    for block in range(depth):
        theirs, ours = f"v.blk.{block}", f"tower.encoder.layers.{block}"
        for name, (module, shape) in linears.items():
            tensors[f"{theirs}.{name}.weight"] = TowerTensor(f"{ours}.{module}.linear.weight", shape)
            for bound in bounds:
                tensors[f"{theirs}.{name}.{bound}"] = TowerTensor(f"{ours}.{module}.{bound}", (), changed_shape=(1,))
        for name, place in norms.items():
            tensors[f"{theirs}.{name}.weight"] = TowerTensor(f"{ours}.{place}_layernorm.weight", (width,))
        for part in "qk":
            norm = TowerTensor(f"{ours}.self_attn.{part}_norm.weight", (width // heads,))
            tensors[f"{theirs}.attn_{part}_norm.weight"] = norm
    return Tower(keys, tensors, in_ollama=False)


TOWERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), TowerFamily(_idefics3, _IDEFICS3)),
    "gemma3": TowerFamily(_gemma3, _SIGLIP),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), TowerFamily(_qwen3_5, _QWEN)),
    "gemma4": TowerFamily(_gemma4, _GEMMA4),
}


def _keys(vision: Config, images: Config, depth: int, heads: int, epsilon: float) -> dict[str, Any]:
    keys = {"patch_size": vision["patch_size"], "embedding_length": vision["hidden_size"], "block_count": depth}
    keys |= {"feed_forward_length": vision["intermediate_size"], "attention.head_count": heads}
    keys["attention.layer_norm_epsilon"] = float(epsilon)
    # mtmd always divides a pixel by 255 first.
    rescaled = 255 * images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 255
    for key, unchanged in (("image_mean", 0), ("image_std", 1)):
        stated = images.get(key, 0.5) if images.get("do_normalize", True) else unchanged
        red, green, blue = stated if isinstance(stated, list) else [stated] * _COLOURS
        keys[key] = [each / rescaled for each in (red, green, blue)]
    # With no word on the activation, mtmd takes the sigmoid approximation of GELU.
    return {"has_vision_encoder": True, "use_gelu": True} | {f"vision.{key}": value for key, value in keys.items()}


def _with_bias(name: str, module: str, *shape: int, kind: str = "") -> dict[str, TowerTensor]:
    weight, bias = TowerTensor(f"{module}.weight", shape, kind), TowerTensor(f"{module}.bias", shape[:1])
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _require(settings: Config, **fixed: object) -> None:
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise Unsupported(f"its {key} is {settings[key]!r:.40} and llama.cpp takes it to be {value!r}")
