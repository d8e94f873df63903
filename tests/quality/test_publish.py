"""The real huggingface_hub client, against a stand-in that speaks Git LFS. Xet uploads are not covered."""

import json
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard, constants

from quantui.cli import main
from quantui.errors import QuantUIError
from quantui.quality.publish import publish
from quantui.quality.record import Passage, Report, read_record, write_record
from tests.quality.hub_for_uploads import COMMIT, TOKEN, Repository, serve_uploads

REPORT = Report(0.0812, 0.85, 21.0, 20.0, 4096, "diary.txt", (), (Passage("my secret", "", 2.0, "a", 0.9, "b", 0.4),))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_uploads() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.fixture
def result(tiny_quantized, tmp_path):
    return shutil.copytree(tiny_quantized(), tmp_path / "result")


def test_the_card_holds_recipe_quality_licence_and_base_model(hub, result):
    hub.repositories["maker/base"] = Repository(files={"README.md": b"---\nlicense: mit\n---\n# Base"})
    write_record(result, replace(read_record(result), source="maker/base", revision=COMMIT, report=REPORT))
    assert publish(result, " https://huggingface.co/ada/small/ ", True, f"{TOKEN}\n") == f"{hub.url}/ada/small"

    repository = hub.repositories["ada/small"]
    assert repository.private
    assert repository.files["model.safetensors"] == (result / "model.safetensors").read_bytes()
    assert set(repository.files) == {".gitattributes", *(file.name for file in result.iterdir())}
    card = ModelCard(repository.files["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("mit", "maker/base")
    for words in ("| 0.0812 | 85.0% |", "plain rounding", "4-bit symmetric, groups of 32", COMMIT, "vLLM"):
        assert words in card.text


def test_nothing_local_or_private_is_published(hub, result, tmp_path):
    source = tmp_path / "ada-home" / "base"
    source.mkdir(parents=True)
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n")
    (result / ".env").write_text(TOKEN)
    record = read_record(result)
    recipe = replace(record.recipe, calibration=(f"{source}/notes.txt", "ada-home/notes.md", "maker/set,split=train"))
    changes = {"source": str(source), "recipe": recipe, "calibration_tokens": 9, "warnings": [f"{source} is short."]}
    write_record(result, replace(record, report=REPORT, **changes))
    publish(result, "small", token=TOKEN)

    files = hub.repositories["ada/small"].files
    everything = b"".join(files.values())
    assert not [word for word in ("ada-home", str(tmp_path), TOKEN, "my secret") if word.encode() in everything]
    assert b"notes.txt; notes.md; maker/set,split=train" in files["README.md"]
    assert ModelCard(files["README.md"].decode()).data.license_name == "own-terms"
    (tmp_path / "quantui.json").write_bytes(files["quantui.json"])
    assert read_record(tmp_path).report.kl == REPORT.kl


def test_the_command_publishes_with_this_machines_login(hub, result, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert main(["publish", str(result), "ada/small", "--private", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"url": f"{hub.url}/ada/small"}
    assert hub.repositories["ada/small"].private


def test_publishing_again_leaves_no_earlier_weights(hub, result):
    hub.repositories["ada/small"] = Repository(files={"quantui.json": b"{}", "old.safetensors": b"", "notes.md": b""})
    publish(result, "ada/small", token=TOKEN)
    assert set(hub.repositories["ada/small"].files) == {"notes.md", *(file.name for file in result.iterdir())}


@pytest.mark.parametrize(
    ("repo", "options", "cause"),
    [
        ("ada/original", {}, "files that QuantUI did not make"),
        ("ada/open", {"private": True}, "is public"),
        ("bob/small", {}, "may not write to bob/small"),
        ("ada/small", {"token": "hf_wrong"}, "does not accept the token"),
        ("ada/small", {"token": "hf_wr\nong"}, "Copy it again"),
        ("ada/small", {"token": ""}, "needs a Hub token"),
        ("ada/two words", {}, "cannot name a repository"),
    ],
)
def test_a_refusal_changes_no_repository(hub, result, monkeypatch, repo, options, cause):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    before = {"ada/original": Repository(files={"model.safetensors": b"floats"}), "ada/open": Repository()}
    hub.repositories.update({name: replace(each, files=dict(each.files)) for name, each in before.items()})
    with pytest.raises(QuantUIError, match=cause):
        publish(result, repo, **options)
    assert hub.repositories == before


def test_a_failed_upload_commits_nothing(hub, result):
    hub.upload_status = 400
    with pytest.raises(QuantUIError, match="nothing was committed"):
        publish(result, "ada/small", token=TOKEN)
    assert hub.repositories == {"ada/small": Repository()}
