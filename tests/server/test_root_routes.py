"""/tokenize, /detokenize, /tokenizer_info, /metrics and /health."""

import io
import json
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers.processors import TemplateProcessing

from quantui.core.errors import QuantUIError
from quantui.engine import opening, pool, queries, worker
from quantui.server import server
from tests.server.agent import QUESTION, TEMPLATE, TOOLS, prompt_of
from tests.server.test_server import ENDLESS, eventually, send
from tests.tiny_models import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.

TOKENIZER = byte_tokenizer()
TOKENIZER.backend_tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
TEXT = "Köln<|im_end|> ."


@pytest.fixture(scope="module")
def client(serving, tiny_model, tmp_path_factory):
    """Its tokenizer puts a token before a text."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("opening") / "model")
    TOKENIZER.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(folder, context=512) as client:
        yield client


def fetch(client, path, body=None):
    connection = send(client, body, path=path, method="GET" if body is None else "POST")
    response = connection.getresponse()
    status, text = response.status, response.read().decode()
    connection.close()
    return status, json.loads(text) if "json" in response.headers["content-type"] else text


def samples(client):
    families = text_string_to_metric_families(fetch(client, "/metrics")[1])
    found = (sample for family in families for sample in family.samples if not sample.name.endswith("_created"))
    return Counter({(each.name.removeprefix("quantui_"), *each.labels.values()): each.value for each in found})


@pytest.mark.parametrize(
    ("fields", "special"),
    [
        ({"prompt": TEXT}, True),
        ({"prompt": TEXT, "add_special_tokens": False}, False),
        ({"content": TEXT}, False),
        ({"content": TEXT, "add_special": True}, True),
    ],
)
def test_a_text_has_transformers_tokens_and_comes_back(client, fields, special):
    tokens = TOKENIZER.encode(TEXT, add_special_tokens=special)
    assert fetch(client, "/tokenize", fields) == (
        200,
        {"tokens": tokens, "count": 8 + special, "max_model_len": 512, "token_strs": None},
    )
    text = "<|endoftext|>" * special + TEXT
    assert fetch(client, "/detokenize", {"tokens": tokens}) == (200, {"prompt": text, "content": text})


def test_tokens_can_be_spelled_and_there_may_be_none(client):
    _, found = fetch(client, "/tokenize", {"content": " ö", "with_pieces": True, "return_token_strs": True})
    assert [each["piece"] for each in found["tokens"]] == [" ", [0xC3], [0xB6]]
    assert (
        found["token_strs"]
        == TOKENIZER.tokenize(" ö")
        == TOKENIZER.convert_ids_to_tokens([each["id"] for each in found["tokens"]])
    )
    assert fetch(client, "/tokenize", {"content": ""})[1]["tokens"] == []
    assert fetch(client, "/detokenize", {"tokens": []})[1]["content"] == ""


def test_messages_are_templated_as_for_a_reply(client):
    for variables in ({}, {"add_generation_prompt": False}):
        expected = TOKENIZER.encode(prompt_of([QUESTION], TOOLS, **variables), add_special_tokens=False)
        assert fetch(client, "/tokenize", {"messages": [QUESTION], "tools": TOOLS} | variables)[1]["tokens"] == expected


def test_the_tokenizer_is_described_as_lm_eval_needs(client):
    _, info = fetch(client, "/tokenizer_info")
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<|im_end|>", None, TEMPLATE)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", {}, "needs one text"),
        ("/tokenize", {"prompt": ["a"]}, "a string"),
        ("/tokenize", {"content": "a", "parse_special": False}, "count as such"),
        ("/tokenize", {"prompt": "x" * 1000}, "over 1,000 tokens"),
        ("/detokenize", {"tokens": [259]}, "vocabulary"),
        ("/detokenize", {"tokens": [2**70, -1]}, "vocabulary"),
        ("/detokenize", {"tokens": [5] * 1001}, "number of tokens"),
        ("/detokenize", {"tokens": ["a"]}, "at tokens[0]"),
    ],
)
def test_what_cannot_be_tokenized(client, monkeypatch, path, body, words):
    monkeypatch.setattr(queries, "MAX_TOKENS", 1000)
    status, found = fetch(client, path, body)
    assert status == 400 and words in found["error"]["message"]


def test_the_metrics_agree_with_the_responses(client, cheap_guesses):
    asked = {
        "prompt": "Once upon " * 15,
        "max_tokens": 60,
        "temperature": 0,
        "n": 2,
        "extra_body": {"ignore_eos": True},
    }
    before = samples(client)
    responses = [client.completions.create(model=name, **asked) for name in ("one", "two")]
    for path in ("/v1/made-up", "/v1/models/made-up"):
        fetch(client, path)
    after = samples(client)
    assert "made-up" not in str(after) and "two" not in str(after)
    grown = {key: value for key, value in (after - before).items() if not key[0].endswith(("_bucket", "_sum"))}
    assert grown == {
        ("requests_total", "/v1/completions", "200"): 2,
        ("requests_total", "/metrics", "200"): 1,
        ("requests_total", "other", "404"): 1,
        ("requests_total", "/v1/models/{name}", "404"): 1,
        ("replies_total", "length", "tiny"): 4,
        ("prompt_tokens_total", "tiny"): 302,
        ("generation_tokens_total", "tiny"): 240,
        ("cached_tokens_total", "tiny"): sum(each.usage.prompt_tokens_details.cached_tokens for each in responses),
        ("drafted_tokens_total", "tiny"): sum(each.engine["drafted_tokens"] for each in responses),
        ("accepted_tokens_total", "tiny"): sum(each.engine["accepted_tokens"] for each in responses),
        ("time_to_first_token_seconds_count", "tiny"): 4,
        ("time_per_output_token_seconds_count", "tiny"): 4,
    }
    assert after["replies_running",] == after["replies_waiting",] == 0


def test_replies_count_as_waiting_then_running_until_their_client_goes(client, script):
    turns, draw = threading.Semaphore(0), script.draw
    script.draw = lambda *arguments: turns.acquire(timeout=60) and draw(*arguments)

    def counts():
        found = samples(client)
        return found["replies_waiting",], found["replies_running",], found["replies_total", "abort", "tiny"]

    connection = send(client, ENDLESS)
    eventually(lambda: counts() == (1, 0, 0))
    turns.release()
    eventually(lambda: counts() == (0, 1, 0))
    connection.close()
    eventually(lambda: counts() == (0, 0, 1))
    turns.release(100)
    assert samples(client)["requests_total", "/v1/completions", "499"] == 1


def test_health_needs_no_key_and_follows_the_model(workers_in_threads, tiny_model, monkeypatch):
    may_load, open_model, servers, workers = threading.Event(), opening.open_model, [], []
    listener, make = socket.create_server(("127.0.0.1", 0)), server.ApiServer
    client = SimpleNamespace(base_url=SimpleNamespace(port=listener.getsockname()[1]))
    monkeypatch.setattr(opening, "open_model", lambda *given: may_load.wait(60) and open_model(*given))
    monkeypatch.setattr(server, "listen", lambda *_: listener)
    monkeypatch.setattr(server, "ApiServer", lambda *given: servers.append(make(*given)) or servers[0])
    monkeypatch.setattr(pool, "ModelWorker", lambda *given: workers.append(worker.ModelWorker(*given)) or workers[-1])
    with redirect_stdout(io.StringIO()) as said, ThreadPoolExecutor(1) as thread:
        serving = thread.submit(server.serve, tiny_model(), api_key="secret")
        try:
            for _ in range(2):  # The second time, nothing but the probe asks for the model.
                assert fetch(client, "/health") == (503, {"status": "loading"})
                may_load.set()
                eventually(lambda: fetch(client, "/health") == (200, {"status": "ok"}))
                may_load.clear()
                eventually(lambda: "Serving" in said.getvalue())
                workers[-1].end(QuantUIError("It crashed."))
        finally:
            may_load.set()
            servers[0].should_exit = True
        serving.result()
