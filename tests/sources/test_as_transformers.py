"""Whatever transformers loads is the same model here, and so is the result that is made from it."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.core.errors import QuantUIError
from quantui.models.families.llama import FAMILIES, describe
from tests.sources import ways_of_saving
from tests.sources.ways_of_saving import HEAD, SINGLE, WAYS, configure, put, take
from tests.tiny_models import CHAT_TEMPLATE

TOKENS = list(range(40, 60))
QUICKLY = {"method": "rtn", "bits": 8, "group_size": 32, "report": False}


@pytest.fixture
def saved(model_copy):
    def save(way):
        change, family, settings = WAYS[way]
        change(folder := model_copy(family, dtype=torch.float32, **settings))
        return folder

    return save


@torch.no_grad()
def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0]


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("way", WAYS)
def test_the_model_and_its_result_are_those_of_transformers(saved, tmp_path, way):
    folder = saved(way)
    expected = in_transformers(folder)
    assert error(quantui.load(folder, backend="torch").logits(TOKENS), expected) < 1e-4
    assert error(quantui.load(folder).logits(TOKENS), expected) < 2e-3
    assert error(in_transformers(quantui.convert(folder, tmp_path / "float", format="float").output), expected) < 1e-5
    result = quantui.quantize(folder, tmp_path / "rounded", **QUICKLY).output
    assert error(quantui.load(result, backend="torch").logits(TOKENS), expected) < 0.1


@pytest.mark.parametrize(
    "way", ["shards_in_subfolders_under_an_index_that_the_config_names", "a_config_for_each_version"]
)
def test_the_hub_gives_the_same_model_and_then_needs_no_connection(saved, hub, monkeypatch, way):
    hub.models["owner/tiny"] = folder = saved(way)
    expected = in_transformers(folder)
    for offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        assert error(quantui.load("owner/tiny").logits(TOKENS), expected) < 2e-3


def test_on_the_hub_an_adapter_goes_with_the_base_that_it_names(saved, hub, tiny_model, tmp_path):
    hub.models["owner/tuned"] = folder = saved("an_adapter_beside_its_base")
    hub.models["owner/base"], expected = tiny_model(dtype=torch.float32), in_transformers(folder)
    put(folder, ways_of_saving.stale(take(folder)))
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "owner/base"}))
    assert error(quantui.load("owner/tuned").logits(TOKENS), expected) < 2e-3


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("tied_by_label_with_another_head", {"tie_word_embeddings": False}),
        ("a_base_model_without_the_prefix", {"tie_word_embeddings": True, "architectures": ["Qwen2ForCausalLM"]}),
    ],
)
def test_a_result_has_the_labels_that_other_runtimes_go_by(saved, tmp_path, way, settings):
    assert config_of(quantui.quantize(saved(way), tmp_path / "out", **QUICKLY).output).items() >= settings.items()


@pytest.mark.parametrize("way", ["biases_that_are_not_stored", "fused_experts", "mixed_types_under_a_wrong_label"])
def test_calibration_reads_the_same_model(saved, tmp_path, way):
    folder = saved(way)
    options = {"method": "awq", "format": "float", "samples": 2, "length": 32, "report": False}
    scaled = quantui.quantize(folder, tmp_path / "scaled", **options).output
    assert error(in_transformers(scaled), in_transformers(folder)) < 0.02


@pytest.mark.parametrize("label", [{"quant_method": "gptq", "bits": 4}, {"load_in_8bit": False, "load_in_4bit": True}])
def test_floats_under_a_quantization_label_are_floats(model_copy, tiny_model, tiny_quantized, tmp_path, label):
    folder = model_copy(config={"quantization_config": label})
    assert quantui.load(folder).logits(TOKENS).equal(quantui.load(tiny_model()).logits(TOKENS))
    result = quantui.quantize(folder, tmp_path / "out", method="rtn", group_size=32, report=False).output
    assert (result / SINGLE).read_bytes() == (tiny_quantized() / SINGLE).read_bytes()


def test_a_label_that_is_only_beside_the_config_is_found(tiny_quantized, tmp_path):
    folder = quantui.convert(tiny_quantized(), tmp_path / "gptq", format="gptq").output
    configure(folder, "quantization_config")
    assert quantui.load(folder).logits(TOKENS).equal(quantui.load(tiny_quantized()).logits(TOKENS))


def test_a_missing_head_is_never_guessed_and_its_remedy_works(model_copy, tiny_model):
    folder = model_copy(config={"tie_word_embeddings": False}, tie_word_embeddings=True)
    for use in (quantui.plan, quantui.load):
        with pytest.raises(QuantUIError, match=f"lacks the tensor {HEAD}.*set tie_word_embeddings to true"):
            use(folder)
    configure(folder, tie_word_embeddings=True)
    assert error(quantui.load(folder).logits(TOKENS), in_transformers(folder)) < 2e-3


@pytest.mark.parametrize("named", ["../model.safetensors", "/model.safetensors", "gone.safetensors", "config.json", 3])
def test_the_config_can_name_only_weights_in_its_folder(model_copy, named):
    folder = model_copy(config={"transformers_weights": named})
    shutil.copy(folder / SINGLE, folder.parent)
    with pytest.raises(QuantUIError, match="transformers_weights"):
        quantui.plan(folder)


def test_a_lost_share_is_named(saved):
    folder = saved("a_share_from_each_process")
    next(folder.glob("shard-00001-*")).unlink()
    with pytest.raises(QuantUIError, match="Gather the shard files of every process"):
        quantui.plan(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_default_is_that_of_the_config_class(family):
    assert describe({"model_type": family}) == describe(AutoConfig.for_model(family).to_dict())


def reply(folder):
    answer = quantui.load(folder).chat("Hello there", temperature=0, max_tokens=4)
    return answer.prompt_tokens, answer.tokens


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json", "tokenizer_config.json"])
def test_a_template_is_found_wherever_it_is_kept(model_copy, tiny_model, tmp_path, file):
    folder = model_copy()
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(settings | {"chat_template": CHAT_TEMPLATE}))
    result = quantui.convert(folder, tmp_path / "out", format="float").output
    assert reply(folder) == reply(result) == reply(tiny_model())


def as_vocabulary_and_merges(folder):
    AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    return "GPT2Tokenizer"


def as_sentencepiece(folder):
    import sentencepiece

    with (folder / "tokenizer.model").open("wb") as file:
        text = iter(["Hello there, user and assistant <|im_start|> <|im_end|>"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text, model_writer=file, model_type="bpe", vocab_size=60, minloglevel=2
        )
    return "LlamaTokenizer"


@pytest.mark.parametrize("save", [as_vocabulary_and_merges, as_sentencepiece])
def test_a_tokenizer_without_tokenizer_json(model_copy, tmp_path, save):
    folder = model_copy()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": save(folder)}))
    (folder / "tokenizer.json").unlink()
    chat = [{"role": "user", "content": "Hello there"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True).input_ids
    result = quantui.convert(folder, tmp_path / "out", format="float").output
    assert reply(folder) == reply(result)
    assert reply(result)[0] == len(ids) > 10


def test_a_tokenizer_class_without_its_files_is_refused(model_copy):
    folder = model_copy("qwen2")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(QuantUIError, match="has no tokenizer"):
        quantui.load(folder)
