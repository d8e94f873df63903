"""A score is refused once the source is no longer what the result was made from."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import quantui
from quantui.jobs.results import add_result, find_result, note_result
from quantui.results.record import Report, Score
from tests.results.training_folder import update_json
from tests.results.version_3 import as_version_3

SHORT = {"windows": 1, "length": 16}


def save_again(folder, factor=1.0):
    """With its size and date as they were."""
    file = folder / "model.safetensors"
    then, tensors = file.stat(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= factor
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(then.st_atime_ns, then.st_mtime_ns))


@pytest.fixture
def source(model_copy):
    return model_copy(max_position_embeddings=32)


@pytest.mark.parametrize(("old", "report"), [(False, False), (True, False), (True, True)])
def test_changed_weights_stop_the_score_of_a_result_and_of_its_conversion(source, tmp_path, old, report):
    result = quantui.quantize(source, tmp_path / "result", method="rtn", report=report).output
    if old:
        as_version_3(result)
    expected, kept = quantui.evaluate(result, **SHORT), shutil.copytree(source, tmp_path / "kept")
    (source / "model.safetensors").touch()
    assert quantui.evaluate(result, **SHORT) == expected

    save_again(source, factor=-1)
    copy = quantui.convert(result, tmp_path / "copy", format="gptq").output
    for model, named in ((result, None), (result, source), (copy, None)):
        with pytest.raises(quantui.QuantUIError, match=r"weights of .* have changed since.*--source"):
            quantui.evaluate(model, named, **SHORT)
    assert quantui.evaluate(result, kept, **SHORT) == expected


def test_a_moved_source_is_missed_and_another_model_is_named_as_that(source, tmp_path, caplog):
    result = quantui.quantize(source, tmp_path / "result", method="rtn", report=False).output
    update_json(source / "config.json", use_cache=False)
    quantui.evaluate(result, **SHORT)
    update_json(source / "config.json", rms_norm_eps=0.5)
    with pytest.raises(quantui.QuantUIError, match=r"settings \(rms_norm_eps\) of .* have changed"):
        quantui.evaluate(result, **SHORT)

    moved = source.rename(tmp_path / "moved")
    with pytest.raises(quantui.QuantUIError, match=r"no longer at .*--source"):
        quantui.evaluate(result, **SHORT)
    assert "is not the original" not in caplog.text
    save_again(moved, factor=2)
    quantui.evaluate(result, moved, **SHORT)
    assert "moved is not the original" in caplog.text


def test_a_hub_source_is_taken_at_its_commit_even_when_it_is_named(hub, source, tiny_model, tmp_path):
    hub.models["maker/base"], hub.revisions["maker/base"] = tiny_model(num_hidden_layers=1), {"old": source}
    result = quantui.quantize("maker/base@old", tmp_path / "result", method="rtn", report=False).output
    assert quantui.evaluate(result, "maker/base", **SHORT) == quantui.evaluate(result, source, **SHORT)


def test_a_result_without_a_digest_knows_its_moved_source(source, tiny_model, tmp_path, caplog):
    result = as_version_3(quantui.quantize(source, tmp_path / "result", method="rtn", report=False).output)
    moved, name = source.rename(tmp_path / "moved"), add_result(result).name
    quantui.evaluate(result, moved, **SHORT)
    assert "is not the original" not in caplog.text

    report = Report(0.1, 0.8, 21.0, 20.0, 4096, "a text")
    for digest, known in (("", (str(source), None)), ("checked", (str(moved), report))):  # Unchecked, as of old.
        note_result(name, "local", score=Score(str(moved), None, 300, report, digest))
        assert (find_result(name).source, find_result(name).report) == known

    save_again(moved, factor=-1)
    for other in (moved, tiny_model(num_hidden_layers=3)):
        quantui.evaluate(result, other, **SHORT)
        assert f"{other} is not the original" in caplog.text
