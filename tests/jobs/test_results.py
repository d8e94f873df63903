import shutil

import pytest

from quantui.errors import QuantUIError
from quantui.jobs.results import delete_result, list_results
from quantui.jobs.store import Order, add_job, models_folder
from quantui.quality.record import read_record
from quantui.recipe import Recipe


def test_a_result_is_listed_and_deleted_only_by_its_owner(tiny_quantized):
    job = add_job(Order("model", Recipe()), owner="ada")
    shutil.copytree(tiny_quantized(), job.output)
    assert [(result.name, result.owner) for result in list_results("ada")] == [(job.name, "ada")]
    assert list_results() == []
    with pytest.raises(QuantUIError, match="no result"):
        delete_result(job.name)
    delete_result(job.name, "ada")
    assert list(models_folder().iterdir()) == []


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
