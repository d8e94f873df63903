"""run.py's decisions. Installing is mocked; the look-up uses the real pip on indexes made here."""

import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the choice of torch is made only on Linux")


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """A checkout whose set-up records what pip is asked to install."""
    state = SimpleNamespace(installs=[], gpu="", torch="", offers=[["2.13.0+cpu"], []], interrupt=False)
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(run.ROOT / name, tmp_path)
    venv = tmp_path / ".venv"
    places = {"ROOT": tmp_path, "VENV": venv, "SCRIPTS": venv / "bin", "PYTHON": str(venv / "bin/python")}
    for name, value in (places | {"UNFINISHED": venv / run.UNFINISHED.name}).items():
        monkeypatch.setattr(run, name, value)

    def install(*arguments):
        if state.interrupt:
            (venv / "lib/half-a-package").touch()
            raise KeyboardInterrupt
        state.installs.append(" ".join(arguments).replace(str(tmp_path), "."))

    def output(command):
        return state.gpu if command[0] == "nvidia-smi" else state.torch if "-c" in command else "pip 25"

    monkeypatch.delenv("QUANTUI_TORCH_INDEX", raising=False)
    monkeypatch.setattr(run, "install", install)
    monkeypatch.setattr(run, "output", output)
    monkeypatch.setattr(run, "torch_versions", lambda source: state.offers[bool(source)])
    return state


@pytest.mark.parametrize(
    ("configured", "public", "choice"),
    [
        (["2.16.0", "2.13.0+cpu", "2.13.0"], [], "torch==2.13.0+cpu"),
        (["2.13.0+cpu"], ["2.13.0+cpu"], "torch==2.13.0+cpu"),
        (["2.13.0+cpu"], ["3.0.0+cpu", "2.16.0+cpu", "2.9.1+cpu"], f"--index-url {run.CPU_INDEX} torch==2.16.0+cpu"),
    ],
)
def test_the_newest_cpu_build_in_range_is_installed_and_held(setup, configured, public, choice):
    setup.offers = [configured, public]
    run.set_up(["app"])
    assert setup.installs == [f"--no-deps {choice}", f"{choice.split()[-1]} --editable ."]


@pytest.mark.parametrize("state", [{"gpu": "GPU 0: H100"}, {"torch": "2.13.0+cu128"}, {"offers": [["2.16.0"], []]}])
def test_torch_is_left_to_pip_where_no_cpu_build_applies(setup, state):
    vars(setup).update(state)
    run.set_up(["app"])
    assert setup.installs == ["--editable ."]


def test_a_failed_look_up_does_not_end_in_cuda(setup):
    setup.offers = [[], []]
    with pytest.raises(SystemExit, match="finds no torch"):
        run.set_up(["app"])
    assert setup.installs == []


def test_set_up_runs_again_only_after_a_change(setup):
    setup.torch = "2.13.0+cpu"
    for parts in (["app"], ["app"], ["app", "test"], ["app"], ["app", "test"]):
        run.set_up(parts)
    assert setup.installs == ["--editable .", "--editable .[test]"]
    with (run.ROOT / "requirements.txt").open("a") as file:
        file.write("another\n")
    run.set_up(["app"])
    assert len(setup.installs) == 3


@pytest.mark.parametrize("first_attempt", [True, False])
def test_only_an_interrupted_first_attempt_is_thrown_away(setup, first_attempt):
    if not first_attempt:
        run.set_up(["app"])
    setup.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        run.set_up(["app", "test"])
    setup.interrupt = False
    run.set_up(["app", "test"])
    assert setup.installs[-1].endswith("--editable .[test]")
    assert Path(run.VENV, "lib/half-a-package").exists() != first_attempt


def test_pip_lists_local_builds_and_a_silent_index_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "PIP", [sys.executable, *run.PIP[1:], "--isolated"])
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for version in ("2.13.0+cpu", "2.14.0"):
        (tmp_path / f"torch-{version}-py3-none-any.whl").touch()
    monkeypatch.setattr(run, "LOOKUP_SECONDS", 3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        source = ["--index-url", f"http://127.0.0.1:{silent.getsockname()[1]}", "--find-links", str(tmp_path)]
        assert run.torch_versions(source) == ["2.14.0", "2.13.0+cpu"]
