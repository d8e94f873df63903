"""Small random models whose norms, biases and outlier channels expose the errors that default values hide."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def byte_tokenizer():
    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


def calm_gemma_norm(model_type, name, gains):
    """Otherwise each block multiplies the rounding errors of those before it, and no comparison is tight."""
    if "post_" in name:  # It sets the size of what a branch adds.
        gains.clamp_(max=1.5).div_(4)
    if model_type.startswith("gemma3"):  # It multiplies by 1 + weight.
        gains -= 1
    elif "q_norm" in name:  # Gemma 4's attention has no scale of its own.
        gains /= 4


def save_tiny_model(folder, model_type, dtype=torch.bfloat16, **overrides):
    tokenizer = byte_tokenizer()
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "initializer_range": 0.05,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)
            elif "norm" in name:
                parameter.uniform_(0.5, 1.5)
                if "layernorm" in name:
                    parameter[[3, 70 % len(parameter)]] *= 8
        for name, tensor in model.state_dict().items():
            if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.normal_(std=0.1)
            elif model_type.startswith(("gemma3", "gemma4")) and "norm" in name:
                calm_gemma_norm(model_type, name, tensor)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
