import codecs
import hashlib
import json
from functools import partial

import pytest
from huggingface_hub import constants

import quantui
from quantui.core.errors import QuantUIError
from quantui.sources.source import fetch, inspect_source
from tests.hub_stand_in import COMMIT


@pytest.mark.parametrize(
    "typed",
    [
        "owner/tiny",
        ' "owner/tiny" ',
        "owner/tiny/",
        "https://huggingface.co/owner/tiny",
        "hf.co/owner/tiny/tree/main",
        "https://huggingface.co/owner/tiny?library=transformers",
    ],
)
def test_a_hub_model_is_planned_from_its_headers_alone(hub, tiny_model, typed):
    hub.models["owner/tiny"] = tiny_model()
    remote, local = quantui.plan(typed), quantui.plan(tiny_model())
    assert remote.model == "owner/tiny"
    assert (remote.output_bytes, remote.download_bytes) == (local.output_bytes, local.source_bytes)
    assert hub.downloads == ["config.json"]


def test_a_download_reports_its_bytes_and_then_works_offline(hub, tiny_model, monkeypatch):
    hub.models["owner/tiny"] = tiny_model()
    source, steps = inspect_source("owner/tiny"), []
    folder = fetch(source, lambda done, total: steps.append((done, total)))
    assert source.revision == COMMIT
    assert steps[-1] == (source.weight_bytes, source.weight_bytes)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(inspect_source("owner/tiny")) == folder
    with pytest.raises(QuantUIError, match="cannot be reached"):
        inspect_source("owner/other")


@pytest.mark.parametrize(
    ("name", "config", "options", "message"),
    [
        ("owner/tinny", {}, {}, "Check the spelling"),
        ("owner/gated", {}, {}, "is gated. Accept its terms at https://huggingface.co/owner/gated"),
        ("owner/tiny", {}, {"revision": "v9"}, "no such revision"),
        ("owner/tiny", {"model_type": "t5"}, {}, "it is an encoder-decoder"),
        ("owner/tiny", {"model_type": "unheard_of"}, {}, "does not know the architecture 'unheard_of'"),
        ("owner/tiny", {}, {"group_size": 128}, r"down_proj \(320\). Use groups of 32 or 64"),
        ("owner/tiny", {"quantization_config": {"quant_method": "hqq"}}, {}, "cannot be read"),
        ("owner/tiny", {"hidden_act": "unheard_of"}, {}, "cannot build"),
        ("owner/tiny", {}, {"calibration": "missing.txt"}, "no calibration file"),
        ("owner/tiny", {}, {"report_text": "missing.txt"}, "no scoring file"),
        ("owner/tiny", {}, {"max_memory": "1MB"}, "Raise the limit"),
    ],
)
def test_refusals_come_before_any_weights(hub, model_copy, tmp_path, name, config, options, message):
    hub.models["owner/tiny"] = model_copy(config=config, intermediate_size=320)
    with pytest.raises(QuantUIError, match=message):
        quantui.quantize(name, tmp_path / "result", **options)
    assert "model.safetensors" not in hub.downloads
    assert not (tmp_path / "result").exists()


def test_a_folder_as_people_type_it(model_copy, monkeypatch):
    folder = model_copy()
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("USERPROFILE", str(folder.parent))
    assert inspect_source(f" '~/{folder.name}/' ").folder == folder.resolve()


def test_a_config_saved_on_windows_reads_the_same(model_copy):
    config = model_copy() / "config.json"
    clean = json.loads(config.read_text())
    config.write_bytes(codecs.BOM_UTF8 + json.dumps(clean, indent=2).replace("\n", "\r\n").encode())
    assert inspect_source(config.parent).config == clean


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda content: content[:-5], "cannot be read as JSON"),
        ("config.json", lambda content: b"[]", "does not hold a JSON object"),
        ("model.safetensors", None, "no safetensors or PyTorch .bin weights"),
        ("model.safetensors", lambda content: content[:-1], "model.safetensors is damaged or cut short"),
        ("model.safetensors", lambda content: b"", "damaged or cut short"),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_folder_is_named(model_copy, file, change, message):
    path = model_copy() / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(QuantUIError, match=message):
        inspect_source(path.parent)


@pytest.mark.parametrize(
    ("shard", "message"), [("../other.safetensors", "its own folder"), ("gone.safetensors", "lacks gone")]
)
def test_an_index_must_list_shards_that_are_in_its_folder(model_copy, shard, message):
    folder = model_copy()
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(QuantUIError, match=message):
        inspect_source(folder)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": "x"}}, "RoPE settings"),
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "RoPE settings"),
        ("config.json", {"hidden_act": "unheard_of"}, "cannot build"),
        ("config.json", {"dtype": [0]}, "refuses the config"),
        ("generation_config.json", {"eos_token_id": {"x": 1}}, "eos_token_id settings"),
        ("tokenizer_config.json", {"model_max_length": "x"}, "tokenizer of .* cannot be loaded"),
    ],
)
def test_a_setting_that_transformers_would_trip_on_later_is_refused(model_copy, file, settings, message):
    path = model_copy() / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(QuantUIError, match=message):
        quantui.load(path.parent)


@pytest.mark.parametrize("typed", ["", "./no/such/folder", "two words", "x" * 5000 + "/a/b", "a\0b"])
def test_a_name_that_is_no_hub_name_never_reaches_the_hub(hub, typed):
    with pytest.raises(QuantUIError, match=r"No model was named|neither a folder nor a Hub name"):
        inspect_source(typed)


def test_a_fingerprint_is_of_the_config_as_stored_which_journals_of_version_1_hold(model_copy):
    folder = model_copy(config={"architectures": ["LlamaModel"]})
    config, weights = json.loads((folder / "config.json").read_text()), (folder / "model.safetensors").stat()
    facts = [[[config, [["model.safetensors", weights.st_size, weights.st_mtime_ns]]]], {}]
    source = inspect_source(folder)
    assert source.config != config
    assert source.fingerprint() == hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


@pytest.mark.parametrize("name", ["Qwen2ForProcessRewardModel", "Qwen2ForRewardModel"])
def test_a_reward_model_is_refused(model_copy, name):
    with pytest.raises(QuantUIError, match=f"{name}.*does not generate text"):
        quantui.plan(model_copy("qwen2", config={"architectures": [name]}))


@pytest.mark.parametrize(
    "work",
    [partial(quantui.quantize, method="rtn", report=False), partial(quantui.convert, format="float")],
    ids=["quantize", "convert"],
)
def test_a_damaged_side_file_is_found_before_the_weights_are_downloaded(hub, model_copy, tmp_path, work):
    hub.models["owner/tiny"] = folder = model_copy()
    (folder / "preprocessor_config.json").write_text("{")
    with pytest.raises(QuantUIError, match=r"preprocessor_config\.json"):
        work("owner/tiny", tmp_path / "out")
    assert "model.safetensors" not in hub.downloads
