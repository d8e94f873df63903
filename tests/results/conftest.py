import shutil

import pytest
from huggingface_hub import constants

from tests.results.hub_for_uploads import TOKEN, serve_uploads


@pytest.fixture
def uploads(point_client_at, monkeypatch):
    """Points the Hub client at a stand-in that takes uploads, and logs in there."""
    with serve_uploads() as server:
        point_client_at(server)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def result(tiny_quantized, tmp_path):
    return shutil.copytree(tiny_quantized(), tmp_path / "result")
