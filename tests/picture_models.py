"""Tiny vision-language models with all that takes a picture to them, and what transformers makes of one."""

from unittest import mock

import torch
import transformers
from PIL import Image, ImageDraw

from quantui.core.pictures import Picture
from tests.formats.gguf_cases import save_tokenizer, update_json
from tests.formats.vision_cases import COLOURS, VISION, save_vision_model

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOKENS = ["<|im_start|>", "<|im_end|>", "<image>", "<begin>", "<end>", "<fake_token_around_image>"]
_TOKENS += ["<end_of_utterance>", "<|video|>", "<audio>", "<boa>", "<eoa>"]
_ROLES = {"image_token": "<image>", "boi_token": "<begin>", "eoi_token": "<end>"}
_ROLES |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_LLAMA, _SIGLIP = VISION["idefics3"]["text_config"], VISION["idefics3"]["vision_config"]
_CLIP = {"text_config": _LLAMA, "vision_config": _SIGLIP | {"model_type": "clip_vision_model", "patch_size": 8}}
_WINDOWS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MIXTURE |= {"shared_expert_intermediate_size": 64}
_QWEN2 = {key: value for key, value in _LLAMA.items() if key not in ("model_type", "head_dim")}
_QWEN2["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_QWEN2_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN2_5_TOWER = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "window_size": 16}


def _with_text(family, **text):
    return VISION[family] | {"text_config": VISION[family]["text_config"] | text}


_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_GRID = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 64}}
_SQUARE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_PINPOINTS = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
_PATCHES = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_QWEN = "<begin><image><end>", "Qwen2VL", _GRID, {}
# The config; the template's mark; the image processor, with its settings; the processor, with its own.
FAMILIES = {
    "idefics3": (VISION["idefics3"], "<image>", "Idefics3", _TILES, {"image_seq_len": 4}, "Idefics3"),
    "smolvlm": (VISION["idefics3"], "<image>", "SmolVLM", _TILES, {"image_seq_len": 4}, "SmolVLM"),
    "gemma3": (
        _with_text("gemma3", num_hidden_layers=6, sliding_window=24),
        *("<begin>", "Gemma3", {"size": {"height": 32, "width": 32}}, {"image_seq_length": 16}, "Gemma3"),
    ),
    "gemma4": (
        _with_text("gemma4", **_WINDOWS, use_bidirectional_attention="vision", num_kv_shared_layers=2),
        *("<image>", "Gemma4", {"patch_size": 4, "max_soft_tokens": 280}, {}, "Gemma4"),
    ),
    "qwen3_5": (VISION["qwen3_5"], *_QWEN, "Qwen3VL"),
    "qwen3_5_moe": (_with_text("qwen3_5", **_MIXTURE), *_QWEN, "Qwen3VL"),
    "qwen2_vl": (
        {"text_config": _QWEN2, "vision_config": _QWEN2_TOWER | {"embed_dim": 32, "hidden_size": 64}},
        *(*_QWEN, "Qwen2VL"),
    ),
    "qwen2_5_vl": (
        {"text_config": _QWEN2, "vision_config": _QWEN2_TOWER | _QWEN2_5_TOWER | {"fullatt_block_indexes": [1]}},
        *(*_QWEN, "Qwen2_5_VL"),
    ),
    "llava": (_CLIP, "<image>\n", "CLIP", _SQUARE, _PATCHES, "Llava"),
    "llava_next": (_CLIP | _PINPOINTS, "<image>\n", "LlavaNext", _SQUARE | _PINPOINTS, _PATCHES, "LlavaNext"),
}


def drawn(colour="red", size=(48, 32)):
    image = Image.linear_gradient("L").resize(size).convert("RGB")
    ImageDraw.Draw(image).ellipse((2, 2, size[0] // 2, size[1] - 4), colour)
    return Picture.from_image(image)


def asking(*parts):
    """A user's turn, of texts and pictures."""
    content = [
        {"type": "text", "text": own} if isinstance(own, str) else {"type": "image", "image": own} for own in parts
    ]
    return {"role": "user", "content": content}


class PictureModel:
    def __init__(self, folder, family):
        config, mark, kind, images, settings, processor = FAMILIES[family]
        self.folder, template = folder, _TEMPLATE.replace("MARK", mark)
        tokenizer = save_tokenizer(folder, "qwen2", _TOKENS, "$A", template, extra_special_tokens=_ROLES)
        self.model = save_vision_model(folder, family, **config, image_token_id=tokenizer.image_token_id)
        images = images if family == "gemma4" else images | COLOURS
        update_json(folder / "preprocessor_config.json", image_processor_type=f"{kind}ImageProcessor", **images)
        update_json(folder / "processor_config.json", processor_class=f"{processor}Processor", **settings)
        whole = getattr(transformers, f"{processor}Processor")
        parts = dict.fromkeys(whole.get_attributes()) | {
            "tokenizer": transformers.AutoTokenizer.from_pretrained(folder)
        }
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        with (  # What only video needs is not installed.
            mock.patch.object(whole, "check_argument_for_proper_class"),
            mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
        ):
            self.processor = whole(**parts, **settings)

    def inputs(self, messages, add_generation_prompt=True):
        parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
        images = [part["image"].image() for part in parts if part["type"] == "image"]
        text = self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
        return self.processor(images=[images] if images else None, text=[text], return_tensors="pt")

    @torch.no_grad()
    def logits(self, messages, reply=(), model=None, **options):
        """After each token of the prompt, and then of the reply."""
        inputs, reply = dict(self.inputs(messages, **options)), torch.tensor([reply], dtype=torch.int64)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], reply * (name == "input_ids")], 1)
        return (model or self.model)(**inputs, use_cache=False).logits[0]
