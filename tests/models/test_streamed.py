import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.models.families.llama import describe
from quantui.models.streamed import StreamedModel
from tests.models.sweep import streamed_logits
from tests.tiny_models import FAMILIES

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 64}),
    ],
)
@torch.no_grad()
def test_a_sublayer_at_a_time_gives_the_logits_of_transformers(tiny_model, family, overrides):
    folder = tiny_model(family, **overrides)
    tokens = torch.randint(259, (2, 40), generator=torch.Generator().manual_seed(0))
    model = StreamedModel(Checkpoint.open(folder), torch.device("cpu"))
    hidden = model.embed(tokens)
    for index in range(2):
        for number in model.sublayers(index):
            hidden = model.load(index, number)(hidden)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits.flatten(0, 1)
    torch.testing.assert_close(model.logits(model.head_input(hidden).flatten(0, 1)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "setting", [{"attn_implementation": "flash_attention_2"}, {"return_dict": False}, {"output_attentions": True}]
)
def test_how_a_model_was_last_run_changes_nothing(tiny_model, model_copy, setting):
    assert torch.equal(streamed_logits(model_copy(config=setting)), streamed_logits(tiny_model()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sparse_config_has_the_defaults_of_transformers(family):
    settings = {
        "model_type": family,
        "hidden_size": 2048,
        "intermediate_size": 96,
        "num_attention_heads": 64,
        "num_hidden_layers": 2,
        "vocab_size": 100,
    }
    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(module.weight.shape) for name, module in model.named_modules() if name.endswith("_proj")}
    described = describe(settings)
    assert described.linear_shapes() == shapes
    assert (described.max_positions, described.tied) == (config.max_position_embeddings, config.tie_word_embeddings)


@pytest.mark.parametrize("layers", [None, 0, -1, "2", 2.5, True, 10**9])
def test_an_impossible_size_is_named(layers):
    settings = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 9}
    with pytest.raises(QuantUIError, match="num_hidden_layers"):
        describe({"model_type": "llama", "num_hidden_layers": layers, **settings})
