import shutil
import socket
import threading
from contextlib import contextmanager

import anthropic
import openai
import pytest

from quantui.engine import worker
from quantui.engine.pool import ModelPool
from quantui.engine.sampler import Sampler
from quantui.engine.worker import ModelOptions
from quantui.server.catalogue import OneModel
from quantui.server.server import ApiServer
from tests.jobs.in_thread import ThreadChild
from tests.server.agent import TEMPLATE, Script

# Strict validation holds every response against the client's own types.
STRICT = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def workers_in_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Child", ThreadChild)
        yield


@pytest.fixture(scope="module")
def running():
    """Runs a uvicorn server on a free port, and gives a client for it."""

    @contextmanager
    def run(server, key=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                with openai.OpenAI(base_url=url, api_key=key or "none", **STRICT) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return run


@pytest.fixture(scope="module")
def serving(workers_in_threads, running):
    def serve(folder, key=None, context=256):
        catalogue = OneModel(ModelPool(), "tiny", ModelOptions(str(folder), context=context))
        return running(ApiServer(catalogue, key), key)

    return serve


@pytest.fixture(scope="module")
def client(serving, tiny_model, tmp_path_factory):
    """For a model whose template has tools and reasoning."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("agent") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(folder, context=2048) as client:
        yield client


@pytest.fixture(scope="module")
def claude(client):
    """Anthropic's client, for the same server."""
    with anthropic.Anthropic(base_url=client.base_url.join("/"), api_key=client.api_key, **STRICT) as other:
        yield other


@pytest.fixture
def script(monkeypatch):
    written = Script()
    monkeypatch.setattr(Sampler, "draw", lambda *arguments: written.draw(*arguments))
    return written
