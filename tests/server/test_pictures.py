"""Pictures reach the model through every route."""

import base64
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from quantui.core.pictures import Picture
from quantui.engine import worker_loop
from quantui.server.reading import MAX_TEXT_BYTES
from tests.picture_models import PictureModel, asking, drawn


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return PictureModel(tmp_path_factory.mktemp("sighted"), "idefics3")


@pytest.fixture(scope="module")
def client(serving, model):
    with serving(model.folder) as client:
        yield client


def chat(client, *pictures):
    parts = [{"type": "image_url", "image_url": {"url": each.data_url, "detail": "auto"}} for each in pictures]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    return client.chat.completions.create(model="", messages=messages, max_tokens=6, temperature=0, logprobs=True)


def test_each_route_gives_what_transformers_does(client, claude, model):
    picture = drawn()
    logits, response = model.logits([asking(picture, "What?")]), chat(client, picture)
    [choice], [other] = response.choices, chat(client, drawn("blue")).choices
    assert choice.logprobs.content[0].logprob == pytest.approx(float(logits[-1].log_softmax(-1).max()), abs=0.01)
    assert choice.logprobs != other.logprobs and response.usage.prompt_tokens == len(logits)

    parts = [{"type": "input_image", "image_url": picture.data_url}, {"type": "input_text", "text": "What?"}]
    asked = {"model": "", "input": [{"role": "user", "content": parts}]}
    assert client.responses.create(**asked, max_output_tokens=6, temperature=0).output_text == choice.message.content
    assert client.responses.input_tokens.count(**asked).input_tokens == len(logits)

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture.data).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    asked = {"model": "", "messages": [{"role": "user", "content": blocks}]}
    [said] = claude.messages.create(**asked, max_tokens=6, extra_body={"temperature": 0}).content
    assert (said.text, claude.messages.count_tokens(**asked).input_tokens) == (choice.message.content, len(logits))

    turns = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
    ]
    results = ({"type": "tool_result", "tool_use_id": "1", "content": own} for own in (blocks, blocks[1:]))
    seen, unseen = (
        claude.messages.count_tokens(model="", messages=[*turns, {"role": "user", "content": [result]}]).input_tokens
        for result in results
    )
    assert seen - unseen >= len(logits) - chat(client).usage.prompt_tokens


def test_a_picture_may_be_larger_than_any_text(client):
    picture = Picture.from_image(Image.frombytes("RGB", (1100, 1000), random.Random(0).randbytes(3_300_000)))
    assert len(picture.data_url) > MAX_TEXT_BYTES
    assert chat(client, picture).usage.completion_tokens == 6


def test_text_is_answered_while_pictures_are_looked_at(client, monkeypatch):
    submitted, done = threading.Semaphore(0), threading.Event()
    submit, sequences_of = worker_loop.WorkerLoop.submit, worker_loop.sequences_of

    def slow(processor, number, request):
        assert len(request.chat.messages[0]["content"]) == 1 or done.wait(60)
        return sequences_of(processor, number, request)

    monkeypatch.setattr(worker_loop, "sequences_of", slow)
    monkeypatch.setattr(worker_loop.WorkerLoop, "submit", lambda *given: submit(*given) or submitted.release())
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(chat, client, drawn()) for _ in range(4)]
        assert all(submitted.acquire(timeout=60) for _ in waiting)
        assert chat(client).choices and not any(each.done() for each in waiting)
        done.set()
        assert all(each.result().choices for each in waiting)


def test_a_model_without_eyes_says_so(serving, tiny_model):
    with serving(tiny_model()) as blind, pytest.raises(openai.BadRequestError, match="only text") as caught:
        chat(blind, drawn())
    assert caught.value.param == "messages"
