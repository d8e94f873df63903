"""What a release stored opens whole. `make_samples.py` made the archive with that release's own code."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quantui
from quantui.cli.main import main
from quantui.formats.reader import Checkpoint
from quantui.jobs.listings import Speed
from quantui.jobs.results import list_results
from quantui.results.record import read_record

RESULTS = {
    "compressed-tensors": "llama-gptq-3bit",
    "gptq": "llama-gptq-8bit-gptq",
    "awq": "llama-awq-4bit-awq",
    "gguf": "llama-rtn-4bit-gguf",
}
KILLED = {"llama": "llama-gptq-4bit", "granite": "granite-gptq-4bit", "mixtral": "mixtral-awq-4bit"}
# Rounding is chaotic. A job that went on without its saved activations would score 1.3 to 2.3 times as high.
KL_TOLERANCE = 1.2


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Holds the source models, and the home folder that the release left."""
    root = tmp_path.resolve()
    with tarfile.open(Path(__file__).with_name("cc72d1d.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        archive.extractall(root)
    for path in root.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"{root}", root.as_posix().encode()))
    monkeypatch.setenv("QUANTUI_HOME", str(root / "home"))
    return root


def read_json(path):
    return json.loads(path.read_bytes())


def assert_holds(found, stored):
    """Later versions may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    else:
        assert json.loads(json.dumps(found)) == stored


def listed_jobs(capsys):
    capsys.readouterr()
    assert main(["jobs", "--json"]) == 0
    return {job["name"]: job for job in json.loads(capsys.readouterr().out)["jobs"]}


@pytest.mark.parametrize("format", RESULTS)
def test_a_result_has_the_logits_and_the_record_that_it_had(root, format, monkeypatch):
    if format == "gguf":  # The release's torch backend held a decoded embedding table in fp16.
        rows = Checkpoint.rows
        monkeypatch.setattr(Checkpoint, "rows", lambda *given: rows(*given).half().float())
    folder = root / "home" / "models" / RESULTS[format]
    logits = quantui.load(folder, backend="torch").logits(read_json(root / "expected.json")["tokens"])
    np.testing.assert_allclose(logits, np.load(root / f"{format}.npy"), atol=1e-4)
    stored = read_json(folder / "quantui.json")
    del stored["version"], stored["transformers_loads"]
    assert stored["recipe"]["format"] == format
    assert_holds(asdict(read_record(folder)), stored)


def test_the_jobs_and_the_models_are_listed(root, capsys):
    stored = {job["name"]: job for job in map(read_json, root.glob("home/jobs/*/job.json"))}
    jobs = listed_jobs(capsys)
    expected = dict.fromkeys(RESULTS.values(), ("finished", False))
    expected |= dict.fromkeys(KILLED.values(), ("interrupted", True))
    assert {name: (job["state"], job["resumable"]) for name, job in jobs.items()} == expected
    for name, job in jobs.items():
        assert_holds(job, {key: stored[name][key] for key in ("id", "owner", "order", "created", "progress")})

    results = {result.name: result for result in list_results()}
    assert results.pop("added").folder == root / "granite"
    assert {result.format: name for name, result in results.items()} == RESULTS
    assert {result.listing.speed for result in results.values()} == {Speed(12.5, "torch")}


@pytest.mark.parametrize("family", KILLED)
def test_a_killed_job_resumes_with_its_finished_block(root, capsys, family):
    output = root / "home" / "models" / KILLED[family]
    finished = {name: tensor.clone() for part in output.rglob("*.part") for name, tensor in load_file(part).items()}
    assert any(name.endswith("weight_packed") for name in finished)

    job = listed_jobs(capsys)[KILLED[family]]
    assert main(["jobs", "--resume", job["id"]]) == 0
    assert "after block 1" in capsys.readouterr().out
    assert listed_jobs(capsys)[KILLED[family]]["state"] == "finished"
    weights = load_file(output / "model.safetensors")
    torch.testing.assert_close({name: weights[name] for name in finished}, finished, rtol=0, atol=0)
    assert read_record(output).report.kl < KL_TOLERANCE * read_json(root / "expected.json")["unbroken_kl"][family]
