"""The chat tab and the API of one app."""

import shutil
import time

import openai
import pytest
import uvicorn
from starlette.applications import Starlette

from quantui.backends.footprint import IMPORT_BYTES
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.pool import ModelPool
from quantui.engine.reply import Sampling
from quantui.engine.worker import ModelOptions, ModelWorker, WorkerMemory
from quantui.jobs.chat import ChatOptions, ChatService
from quantui.jobs.conversation import ChatModel
from quantui.jobs.owners import LOCAL_OWNER
from quantui.jobs.sharing import API_CLIENT
from quantui.jobs.store import models_folder
from quantui.server.routes import results_api
from tests.jobs.in_thread import run_children_in_threads
from tests.jobs.waiting import PATIENCE_SECONDS, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.

HELLO = [{"role": "user", "content": "Hello"}]
# Too much for the connection to buffer, so it lasts until it is closed.
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "n": 8, "logprobs": 9, "logit_bias": {"2": -100}, "stream": True}


@pytest.fixture
def loads(monkeypatch):
    return run_children_in_threads(monkeypatch)


@pytest.fixture
def pool(loads, tiny_quantized):
    for name in "abc":
        shutil.copytree(tiny_quantized(), models_folder() / name)
    pool = ModelPool(threads=1)
    yield pool
    pool.close()


@pytest.fixture
def api(pool, running):
    config = uvicorn.Config(Starlette(routes=results_api(pool, None)), log_config=None, ws="none")
    with running(uvicorn.Server(config)) as client:
        yield client


@pytest.fixture
def service(pool):
    return ChatService(pool)


def in_chat(service, *sides):
    sides = [ChatModel(side) if isinstance(side, str) else side for side in sides]
    run = service.ask([], "Hello", ChatOptions(sides, sampling=Sampling(max_tokens=8, temperature=0)))
    assert run.finished.wait(PATIENCE_SECONDS)
    return run.turns[0]


def by_api(api, name):
    return api.chat.completions.create(model=name, messages=HELLO, max_tokens=8, temperature=0)


def in_memory(pool):
    return "".join(
        name
        for name in "abc"
        if pool.in_memory(ModelOptions(str(models_folder() / name), context=AUTO_CONTEXT), LOCAL_OWNER)
    )


def leave_memory_for(models, monkeypatch):
    monkeypatch.setattr("quantui.engine.pool.available_memory", lambda: int((models + 0.5) * IMPORT_BYTES))
    monkeypatch.setattr(ModelWorker, "memory", WorkerMemory())


def test_a_model_that_both_use_is_loaded_once_and_has_one_cache(api, service, loads):
    answer = in_chat(service, "a").answers[0]
    response = by_api(api, "a")
    assert response.choices[0].message.content == answer.text
    assert response.usage.prompt_tokens_details.cached_tokens == answer.reply.prompt_tokens - 1
    by_api(api, "b")
    assert in_chat(service, "a", "b").answered
    assert len(loads) == 2


def test_the_api_counts_as_other_work_for_as_long_as_a_request_lasts(api, pool):
    before = time.monotonic()
    assert not pool.used_since(API_CLIENT, before)
    with api.completions.create(model="a", **ENDLESS):
        assert pool.used_since(API_CLIENT, time.monotonic())
    wait_for(lambda: not pool.used_since(API_CLIENT, time.monotonic()))
    assert pool.used_since(API_CLIENT, before)


def test_trust_in_a_models_code_is_not_lent_to_the_api(api, service, loads):
    assert in_chat(service, ChatModel("a", trust_remote_code=True)).answered
    by_api(api, "a")
    assert len(loads) == 2


def test_the_least_recently_used_model_makes_way_whoever_loaded_it(api, service, pool, monkeypatch):
    leave_memory_for(2, monkeypatch)
    in_chat(service, "a")
    by_api(api, "b")
    assert in_memory(pool) == "ab"
    by_api(api, "c")
    assert in_memory(pool) == "bc"
    assert in_chat(service, "a").answered
    assert in_memory(pool) == "ac"


def test_a_model_that_is_answering_the_api_stays_and_counts(api, service, pool, monkeypatch):
    leave_memory_for(2, monkeypatch)
    with api.completions.create(model="a", **ENDLESS):
        turn = in_chat(service, "b", "c")
        assert (turn.answered, bool(turn.shortfall), turn.crowded, in_memory(pool)) == (True, True, True, "ac")
        leave_memory_for(1, monkeypatch)
        assert "other models are answering" in in_chat(service, "b").answers[0].error
        with pytest.raises(openai.RateLimitError, match="other models are answering"):
            by_api(api, "b")
        assert in_chat(service, "a").answered
        service.unload(LOCAL_OWNER)
        assert in_memory(pool) == "a"


def test_a_result_that_is_made_again_is_loaded_again(api, service, pool, loads, tiny_quantized):
    in_chat(service, "a")
    shutil.rmtree(models_folder() / "a")
    shutil.copytree(tiny_quantized(bits=3), models_folder() / "a")
    assert by_api(api, "a").choices[0].message.content == in_chat(service, "a").answers[0].text
    assert (len(loads), len(pool._entries)) == (2, 1)


def test_one_copy_serves_its_folder_its_backend_by_name_and_any_shorter_context(api, service, loads, tmp_path):
    (tmp_path / "link").symlink_to(models_folder() / "a")
    by_api(api, "a")
    backend = in_chat(service, f"{tmp_path}/link/").answers[0].reply.backend
    assert in_chat(service, ChatModel("a", backend, 8192)).answered  # Past the model's own, so the same context.
    short = in_chat(service, ChatModel("a", context=26)).answers[0].reply
    assert short.prompt_tokens + len(short.tokens) == 26
    assert "context of 8 tokens" in in_chat(service, ChatModel("a", context=8)).answers[0].error
    assert len(loads) == 1


@pytest.mark.parametrize("plenty", [False, True])
def test_the_apis_context_is_what_memory_allowed_at_first(api, service, loads, tiny_quantized, monkeypatch, plenty):
    name = shutil.copytree(tiny_quantized(max_position_embeddings=8192), models_folder() / "long").name
    in_chat(service, ChatModel(name, context=AUTO_CONTEXT))
    for models in (100, -1) if plenty else (-1, 100):
        leave_memory_for(models, monkeypatch)
        with pytest.raises(openai.BadRequestError, match="8,192 tokens" if plenty else "4,096 tokens"):
            api.completions.create(model=name, prompt=[5] * 8192)
    assert len(loads) == 1


def test_a_shorter_context_frees_the_longer_copy_that_only_chat_wanted(service, pool):
    in_chat(service, "a")
    in_chat(service, ChatModel("a", context=64))
    assert [each.worker.options.context for each in pool._entries] == [64]


def test_chat_does_not_unload_what_the_api_still_wants_kept(api, service, pool):
    by_api(api, "a")
    in_chat(service, "a")
    in_chat(service, "b")
    service.unload(LOCAL_OWNER)
    assert in_memory(pool) == "a"


def test_what_a_starting_worker_already_holds_is_not_needed_twice(api, service, pool, monkeypatch):
    in_chat(service, "a")
    monkeypatch.setattr("quantui.engine.pool.available_memory", lambda: IMPORT_BYTES // 2)
    monkeypatch.setattr(ModelWorker, "memory", WorkerMemory(IMPORT_BYTES, IMPORT_BYTES))
    by_api(api, "b")
    assert in_memory(pool) == "ab"
