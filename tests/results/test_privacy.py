"""No mark from a training folder reaches a result, a download or an upload."""

import io
import json
import shutil
import zipfile

import pytest
import torch
from gguf import GGUFReader
from gradio.routes import App
from safetensors.torch import load, load_file, save_file
from starlette.testclient import TestClient

import quantui
from quantui.cli.main import main
from quantui.formats.registry import DEFAULT_FORMAT, FORMATS
from quantui.jobs.results import add_result, delete_result
from quantui.results.shared_files import shared_files
from quantui.web.downloads import router
from quantui.web.visitor import Visitors
from tests.results.training_folder import MARK, NEEDED, add_private_files, files_in, marked, training_folder
from tests.results.version_3 import as_version_3

QUICK = {"method": "rtn", "report": False}


@pytest.fixture(scope="module")
def source(tiny_model, tmp_path_factory):
    return training_folder(tiny_model(), tmp_path_factory.mktemp(MARK))


@pytest.fixture(scope="module")
def made(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(source.parent)
        texts = {"calibration": f"{MARK}-clients/merger", "report_text": f"{MARK}-diary.txt"}
        return quantui.quantize(source.name, f"{MARK}-result", effort="fast", samples=2, length=32, **texts)


def download(folder, query=""):
    app = App(routes=list(router.routes))
    app.state.visitors = Visitors(None)
    answer = TestClient(app).get(f"/download/result/{add_result(folder).name}{query}")
    assert answer.status_code == 200
    assert MARK not in answer.headers["content-disposition"]
    return answer.content


def zipped(folder):
    archive = zipfile.ZipFile(io.BytesIO(download(folder)))
    assert MARK not in str(archive.namelist())
    return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def uploaded(folder, hub):
    assert main(["publish", str(folder), "ada/small"]) == 0
    return hub.repositories["ada/small"].files


@pytest.mark.parametrize("format", FORMATS)
def test_no_mark_is_in_any_format(made, uploads, tmp_path, format):
    folder = (
        made.output if format == DEFAULT_FORMAT else quantui.convert(made.output, tmp_path / MARK, format=format).output
    )
    on_disk = files_in(folder)
    for files in (on_disk, zipped(folder), uploaded(folder, uploads)):
        assert marked(files) == []
        assert files.keys() >= NEEDED | on_disk.keys()
    assert json.loads(on_disk["config.json"])["tower"] == {"size": 4}
    assert json.loads(on_disk["generation_config.json"])["stop_strings"] == ["/end"]
    assert b"\nbase_model: maker/base\n" in on_disk["README.md"]


def test_no_mark_comes_from_an_adapter_or_into_a_gguf_job(source, tmp_path):
    (adapter := tmp_path / f"{MARK}-adapter").mkdir()
    lora = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    halves = {f"{lora}A.weight": torch.ones(4, 128) / 99, f"{lora}B.weight": torch.ones(128, 4) / 99}
    save_file(halves, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(source)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    (adapter / "tokenizer_notes.txt").write_text(MARK)
    (adapter / "README.md").write_text(f"---\nbase_model: {source}\n---\n")
    files = files_in(quantui.quantize(adapter, tmp_path / "out", format="gguf", **QUICK).output)
    assert marked(files) == []
    assert files.keys() >= NEEDED
    assert b"\nlicense: mit\nbase_model: maker/base\n" in files["README.md"]


def test_the_private_facts_follow_a_result_that_moves_and_go_when_it_is_deleted(made, source, scratch_home, tmp_path):
    copy = quantui.convert(made.output, tmp_path / "copy", format="float").output
    (scratch_home / "models").mkdir()
    result = add_result(shutil.move(copy, scratch_home / "models" / "renamed"))
    assert (result.source, result.report, result.record.warnings) == (str(source), made.report, made.warnings)
    assert MARK in result.report.text
    assert result.record.recipe.calibration == (f"{MARK}-clients/merger",)
    assert any("COPYING is left out, since it is a link" in warning for warning in made.warnings)
    assert quantui.evaluate(result.folder, windows=1, length=16).kl > 0
    kept = set((scratch_home / "private").iterdir())
    delete_result("renamed")
    assert {path.stem for path in kept - set((scratch_home / "private").iterdir())} == {result.record.id}


def test_another_machine_is_asked_for_the_original(made, source, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTUI_HOME", str(tmp_path))
    with pytest.raises(quantui.QuantUIError, match=r"only the machine that made it.*--source"):
        quantui.evaluate(made.output)
    assert quantui.evaluate(made.output, source, windows=1, length=16).kl > 0


def test_links_to_the_hubs_blobs_and_to_a_base_models_tokenizer_are_followed(model_copy, tiny_model, tmp_path):
    folder, blob = model_copy(), tmp_path / ("ab" * 20)
    blob.write_text("Terms.")
    (folder / "LICENSE").symlink_to(blob)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
        (folder / name).symlink_to(tiny_model() / name)
    result = quantui.quantize(folder, tmp_path / "out", **QUICK)
    for name in ("LICENSE", "tokenizer.json", "chat_template.jinja"):
        assert not (result.output / name).is_symlink()
        assert (result.output / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("ours", [True, False])
def test_a_folder_that_holds_secrets_is_shared_and_converted_without_them(made, source, uploads, tmp_path, ours):
    folder = as_version_3(shutil.copytree(made.output, tmp_path / MARK))
    add_private_files(folder)
    if ours:  # Such a job copied what the source's links led to.
        (folder / "COPYING").unlink()
        shutil.copy(source / "COPYING", folder)
    if not ours:
        (folder / "quantui.json").unlink()
        (folder / "README.md").write_text(f"Trained in /home/{MARK}")
    before, converted = files_in(folder), quantui.convert(folder, tmp_path / "copy", format="gptq").output
    for files in [zipped(folder), uploaded(folder, uploads)] if ours else [zipped(folder)]:
        assert marked(files) == []
        torch.testing.assert_close(load(files["model.safetensors"]), load_file(folder / "model.safetensors"))
    assert marked(files_in(converted)) == []
    assert files_in(folder) == before


def test_a_gguf_file_that_is_named_after_its_folder_is_shared_under_another_name(made, uploads, tmp_path):
    folder = as_version_3(quantui.convert(made.output, tmp_path / "old", format="gguf").output)
    [file] = folder.glob("*.gguf")
    name = GGUFReader(file).fields["general.name"].contents().encode()
    key = b"general.name\x08\0\0\0" + len(name).to_bytes(8, "little")
    content = file.read_bytes().replace(key + name, key + MARK.encode().ljust(len(name), b"-"))
    file.rename(old := folder / f"{MARK}-Q4_0.gguf").write_bytes(content.replace(b"general.type", b"general.none"))
    (folder / "Modelfile").write_text(f"FROM ./{old.name}\n")
    assert marked({"file": old.read_bytes()})

    (single := tmp_path / "single.gguf").write_bytes(download(folder, "?gguf=1"))
    for theirs, ours in zip(GGUFReader(single).tensors, GGUFReader(old).tensors, strict=True):
        assert theirs.data.tobytes() == ours.data.tobytes()
    for files in (zipped(folder), uploaded(folder, uploads)):
        assert marked(files) == []
        assert files[files["Modelfile"].decode().removeprefix("FROM ./").strip()] == single.read_bytes()


def test_a_modelfile_is_shared_only_if_it_names_nothing_but_its_gguf_file(result, tmp_path):
    folder = quantui.convert(result, tmp_path / "gguf", format="gguf").output
    [file], own = folder.glob("*.gguf"), (folder / "Modelfile").read_text()
    for place, text, shared in (
        (folder, own + 'TEMPLATE """{{ .Prompt }}\n /think"""\n', True),
        (folder, f"FROM {file}\n", False),
        (folder, own + "ADAPTER acme.gguf\n", False),
        (folder, own + "# Made in /home/alice\n", False),
        (result, "FROM /home/alice/model\n", False),
    ):
        (place / "Modelfile").write_text(text)
        assert ("Modelfile" in shared_files(place, None).files) == shared


def test_licences_of_any_name_follow_a_hub_model_and_are_named_for_a_folder(hub, model_copy, tmp_path):
    names = {"MODEL_LICENSE_AGREEMENT.txt", "Community License for Baichuan2 Model.pdf", "LICENSE-model"}
    names |= {"License-Llama3.txt", "Apache_License.txt", "GEMMA_TERMS_OF_USE.md"}
    hub.models["maker/base"] = folder = model_copy()
    for name in names:
        (folder / name).write_text("Terms.")
    local = quantui.quantize(folder, tmp_path / "local", **QUICK)
    assert not names & files_in(local.output).keys()
    assert {warning.partition(" is left out")[0] for warning in local.warnings} >= names
    result = quantui.quantize("maker/base", tmp_path / "out", **QUICK).output
    assert zipped(result).keys() >= names
    (result / "quantui.json").unlink()
    assert zipped(quantui.convert(result, tmp_path / "copy", format="float").output).keys() >= names
