import json

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import quantui
from tests.results.version_3 import as_version_3

QUICK = {"method": "rtn", "report": False}


def card_in(folder):
    return ModelCard.load(folder / "README.md")


@pytest.fixture
def on_hub(hub, model_copy):
    hub.models["maker/base"] = folder = model_copy()
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n# Base")
    return hub


def test_name_licence_and_base_model_last_through_conversions_and_the_hub(on_hub, tmp_path):
    on_hub.models["ada/small"] = first = quantui.quantize("maker/base", tmp_path / "first", **QUICK).output
    second = quantui.convert("ada/small", tmp_path / "second", format="gptq").output
    third = quantui.quantize(second, tmp_path / "third", format="awq", samples=1, length=8).output
    for folder, format in ((first, "compressed-tensors"), (second, "gptq"), (third, "awq")):
        card = card_in(folder)
        assert (card.data.license_name, card.data.base_model) == ("own-terms", "maker/base")
        assert (card.data.tags, card.data.base_model_relation) == (["quantui", format], "quantized")
        assert f"# maker/base, in the {format} format" in card.text
        assert "| method | plain rounding |" in card.text


@pytest.mark.parametrize(("published", "bases"), [(False, "maker/base"), (True, ["maker/base", "ada/lora"])])
def test_an_adapters_card_names_its_base_and_that_ones_licence(on_hub, tmp_path, published, bases):
    (adapter := tmp_path / "lora").mkdir()
    lora = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    halves = {f"{lora}A.weight": torch.zeros(4, 128), f"{lora}B.weight": torch.zeros(128, 4)}
    save_file(halves, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": "maker/base"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    on_hub.models["ada/lora"] = adapter
    card = card_in(quantui.quantize("ada/lora" if published else adapter, tmp_path / "out", **QUICK).output)
    assert (card.data.license_name, card.data.base_model) == ("own-terms", bases)


def test_another_tools_weights_are_not_credited_to_a_recipe(result, tmp_path):
    (result / "quantui.json").unlink()
    (result / "README.md").write_text("---\nlicense: mit\nbase_model: maker/base\n---\nTheirs.")
    job = quantui.quantize(result, tmp_path / "job", format="gptq", group_size=32, samples=1, length=8).output
    again = quantui.convert(job, tmp_path / "again", format="awq").output
    for folder in (job, again, quantui.convert(result, tmp_path / "copy", format="awq").output):
        card = card_in(folder)
        assert (card.data.license, card.data.base_model) == ("mit", "maker/base")
        assert not [words for words in ("GPTQ", "balanced", "Made with", "Theirs") if words in card.text]
    assert "| method | not known" in card_in(again).text


@pytest.mark.parametrize("old", [False, True])
def test_a_conversion_keeps_every_edit_to_the_card(result, tmp_path, old):
    file = (as_version_3(result) if old else result) / "README.md"
    text = file.read_text().replace("tags:\n", "language: fr\ntags:\n- legal\n")
    text = text.replace("## Recipe\n", "Good at contracts.\n\n## Recipe\n").replace("\nFor Q", "\nMy café's.\n\nFor Q")
    file.write_bytes(b"\xef\xbb\xbf" + (text + "\n## Use\n\nAsk it.\n").replace("\n", "\r\n").encode())
    card = card_in(quantui.convert(result, tmp_path / "copy", format="gguf").output)
    assert (card.data.language, card.data.library_name) == ("fr", "gguf")
    assert card.data.tags == ["legal", "quantui", "gguf"]
    for words in (
        "Good at contracts.",
        "My café's.",
        "## Use\n\nAsk it.",
        "in the gguf format",
        "## Recipe",
        "llama.cpp",
    ):
        assert card.text.count(words) == 1
    assert "compressed-tensors" not in card.text
    assert "tiny-llama" not in card.text


def test_a_card_that_is_wholly_its_owners_stays_as_it_is(result, tmp_path):
    (result / "README.md").write_text("# Mine\n")
    copy = quantui.convert(result, tmp_path / "copy", format="float").output
    assert (copy / "README.md").read_text() == "# Mine\n"
