import json
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantui.cli.main import main
from quantui.core.errors import QuantUIError
from quantui.jobs.listings import Speed
from quantui.jobs.results import add_result, delete_result, list_missing, list_results, note_result
from quantui.jobs.store import add_job, models_folder
from quantui.methods.recipe import Recipe
from quantui.planning.job_spec import JobSpec
from quantui.results.record import Report, Score, read_record

SCORE = Score("owner/base", "abc", 300, Report(0.1, 0.8, 21.0, 20.0, 4096, "a text"))


def test_a_result_is_listed_and_deleted_only_by_its_owner(tiny_quantized):
    job = add_job(JobSpec("model", Recipe()), owner="ada")
    shutil.copytree(tiny_quantized(), job.output)
    assert [(result.name, result.owner) for result in list_results("ada")] == [(job.name, "ada")]
    assert list_results() == []
    with pytest.raises(QuantUIError, match="no result"):
        delete_result(job.name)
    delete_result(job.name, "ada")
    assert list(models_folder("ada").iterdir()) == []


def test_nothing_but_our_own_results_can_be_deleted(tiny_model, tiny_quantized, scratch_home):
    foreign = shutil.copytree(tiny_model(), models_folder() / "foreign")
    outside = shutil.copytree(tiny_quantized(), scratch_home / "outside")
    for name in ("foreign", "../outside", str(outside), "", ".", ".."):
        with pytest.raises(QuantUIError, match="no result"):
            delete_result(name)
    assert (foreign / "config.json").exists()
    assert (outside / "config.json").exists()


def test_deleting_a_linked_result_removes_only_the_link(tiny_quantized, tmp_path):
    target = shutil.copytree(tiny_quantized(), tmp_path / "target")
    models_folder().mkdir()
    (models_folder() / "link").symlink_to(target)
    delete_result("link")
    assert list_results() == []
    assert (target / "config.json").exists()


def test_a_folder_that_may_not_be_entered_hides_no_result(tiny_quantized, monkeypatch):
    shutil.copytree(tiny_quantized(), models_folder() / "result")
    (models_folder() / "lost+found").mkdir()

    def read(folder):  # Root may enter any folder, so the refusal is staged.
        if folder.name == "lost+found":
            raise PermissionError(folder)
        return read_record(folder)

    monkeypatch.setattr("quantui.jobs.results.read_record", read)
    assert [result.name for result in list_results()] == ["result"]


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("ours", [True, False])
def test_an_added_checkpoint_is_never_changed_or_deleted(tiny_quantized, tmp_path, ours):
    folder = shutil.copytree(tiny_quantized(), tmp_path / "my 模型")
    if not ours:
        (folder / "quantui.json").unlink()
    before = files_in(folder)
    name = add_result(f' "{folder}" ').name
    note_result(name, "local", score=SCORE, speed=Speed(10.0, "avx2"))
    assert add_result(folder).name == name == "my-模型"
    [result] = list_results()
    assert (result.format, result.listing.widths, bool(result.record)) == ("compressed-tensors", "4", ours)
    assert (result.listing.comparison if ours else result.origin, result.listing.speed) == (SCORE, Speed(10.0, "avx2"))
    assert list_results("ada") == []
    delete_result(name)
    assert list_results() == []
    assert files_in(folder) == before


def test_another_tools_folder_in_our_own_is_not_deleted_either(tiny_model):
    foreign = shutil.copytree(tiny_model(), models_folder() / "foreign")
    delete_result(add_result(foreign).name)
    assert files_in(foreign) == files_in(tiny_model())


def test_figures_go_when_the_weights_change(tiny_quantized, tmp_path):
    folder = shutil.copytree(tiny_quantized(), tmp_path / "model")
    note_result(add_result(folder).name, "local", score=SCORE, speed=Speed(10.0, "avx2"))
    shutil.copy(tiny_quantized(bits=8) / "model.safetensors", folder)
    [result] = list_results()
    assert (result.report, result.listing.speed) == (None, None)


def test_a_result_keeps_its_owner_once_its_job_is_gone_and_a_score_goes_into_its_record(tiny_quantized):
    job = add_job(JobSpec("model", Recipe()), owner="ada")
    shutil.copytree(tiny_quantized(), job.output)
    assert not add_result(job.output, "ada").elsewhere
    shutil.rmtree(job.folder)
    assert list_results() == []
    note_result(job.name, "ada", score=SCORE)
    assert read_record(job.output).report == SCORE.report


def test_a_moved_checkpoint_is_missing_until_it_is_added_again(tiny_quantized, tmp_path, capsys):
    folder = shutil.copytree(tiny_quantized(), tmp_path / "model")
    note_result(add_result(folder).name, "local", speed=Speed(10.0, "avx2"))
    moved = folder.rename(tmp_path / "moved")
    assert ([each.name for each in list_missing()], list_results()) == (["model"], [])
    assert main(["eval", "model"]) == 1
    assert f"model was at {folder}. Its folder is gone." in capsys.readouterr().err
    found = add_result(moved)
    assert (found.name, found.folder, found.listing.speed, list_missing()) == ("model", moved, Speed(10.0, "avx2"), [])

    (moved / "quantui.json").write_text("{")
    assert "cannot be read as JSON" in list_missing()[0].problem
    delete_result("model")
    assert (list_missing(), (moved / "model.safetensors").exists()) == ([], True)


def test_a_result_that_is_renamed_in_the_home_takes_its_figures_along_once_it_is_added(tiny_quantized):
    folder = shutil.copytree(tiny_quantized(), models_folder() / "old")
    note_result("old", "local", speed=Speed(10.0, "avx2"))
    found = add_result(folder.rename(folder.with_name("new")))
    assert (found.name, found.elsewhere, found.listing.speed, list_missing()) == ("new", False, Speed(10.0, "avx2"), [])


def test_a_listing_of_version_1_opens_whole(tiny_model, scratch_home):
    add_result(tiny_model(), wanted_name="old")
    file = scratch_home / "listings" / "old.json"
    stored = json.loads(file.read_text()) | {"version": 1, "score": asdict(SCORE), "published": "there"}
    del stored["comparison"], stored["score"]["source_digest"]
    file.write_text(json.dumps(stored))
    [result] = list_results()
    assert (result.origin, result.listing.published) == (SCORE, "there")


def test_two_folders_of_one_name_are_told_apart(tiny_model, tmp_path):
    names = [add_result(shutil.copytree(tiny_model(), tmp_path / parent / "out")).name for parent in "ab"]
    assert names == ["out", "out-2"]


def test_a_checkpoint_in_bin_files_has_a_size_and_an_adapter_is_not_added(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny_model() / "model.safetensors"), folder / "pytorch_model.bin")
    assert add_result(folder).size_bytes == (folder / "pytorch_model.bin").stat().st_size

    lora = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    halves = {f"{lora}A.weight": torch.ones(4, 128), f"{lora}B.weight": torch.ones(128, 4)}
    save_file(halves, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(folder)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(QuantUIError, match="is an adapter, not"):
        add_result(tmp_path)


@pytest.mark.parametrize(("typed", "cause"), [("  ", "No folder"), ("owner/model", "folder"), (".", "no config.json")])
def test_what_is_no_checkpoint_is_not_added(typed, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantUIError, match=cause):
        add_result(typed)
