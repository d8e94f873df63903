"""The API of the real app, behind Gradio's middleware and our own."""

import itertools
import shutil

import httpx
import openai
import psutil
import pytest

from tests.browser.driver import App

HELLO = [{"role": "user", "content": "你好"}]
ROOT_PATHS = ("/health", "/metrics", "/tokenize", "/detokenize", "/tokenizer_info")


def client_of(app, key):
    return openai.OpenAI(base_url=f"{app.url}/v1", api_key=key, max_retries=0)


def status(app, path, key=""):
    return httpx.get(app.url + path, headers={"x-api-key": key}, trust_env=False).status_code


def holds_torch(process):
    return any("libtorch" in mapping.path for mapping in process.memory_maps())


def test_the_password_is_the_key_and_only_a_worker_imports_torch(tmp_path, tiny_quantized):
    shutil.copytree(tiny_quantized(), tmp_path / "home" / "models" / "mine")
    with App(tmp_path, "--auth", "me:secret", QUANTUI_API_KEY="") as app:
        with pytest.raises(openai.AuthenticationError):
            client_of(app, "none").models.list(extra_headers={"Authorization": openai.omit})
        with pytest.raises(openai.AuthenticationError):
            client_of(app, "me").chat.completions.create(model="mine", messages=HELLO)
        client = client_of(app, "secret")
        assert [model.id for model in client.models.list()] == ["mine"]
        assert [status(app, path) for path in ROOT_PATHS] == [200, 401, 401, 401, 401]
        assert [status(app, path, "secret") for path in ROOT_PATHS] == [200, 200, 405, 405, 404]
        assert client.post(f"{app.url}/tokenize", body={"model": "mine", "prompt": "Hi"}, cast_to=object)["count"] == 2
        endless = {"model": "mine", "messages": HELLO, "n": 32, "logit_bias": {"2": -100}, "stream": True}
        # A browser's header, to which Gradio would answer with a compressed and buffered stream.
        with client.chat.completions.create(**endless, extra_headers={"Accept-Encoding": "gzip, br"}) as stream:
            assert "content-encoding" not in stream.response.headers
            assert any(chunk.choices[0].delta.content for chunk in itertools.islice(stream, 100))
        # Only if that hang-up got through the middleware is there room for as many again.
        response = client.with_options(max_retries=5).chat.completions.create(
            **endless | {"stream": False, "max_tokens": 2}
        )
        assert response.usage.completion_tokens == 64
        server = psutil.Process(app.process.pid)
        workers = list(filter(holds_torch, server.children()))
        assert (holds_torch(server), len(workers)) == (False, 1)
    assert not [left for left in psutil.wait_procs(workers, 60)[1] if left.status() != psutil.STATUS_ZOMBIE]


def test_a_public_app_has_no_api(tmp_path, tiny_quantized):
    shutil.copytree(tiny_quantized(), tmp_path / "home" / "models" / "mine")
    with App(tmp_path, "--public", QUANTUI_API_KEY="secret") as app:
        assert {status(app, path, "secret") for path in ROOT_PATHS} == {404}
        with pytest.raises(openai.NotFoundError):
            client_of(app, "secret").models.list()
        with pytest.raises(openai.NotFoundError):
            client_of(app, "secret").chat.completions.create(model="mine", messages=HELLO)
