"""Pictures in chat, against transformers on tiny models."""

import functools
import shutil
import threading
from multiprocessing import Pipe

import pytest
import torch
from PIL import Image

import quantui
from quantui.backends.decoder import Step, check_steps
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.engine.errors import RequestError
from quantui.engine.lookup import Lookup
from quantui.engine.request import request_of
from quantui.engine.sequence import sequences_of
from quantui.engine.worker_loop import WorkerLoop
from quantui.formats.gguf.modelfile import projectors_in
from quantui.models.picture_tokens import behind, plain
from quantui.models.sight import FAMILIES, takes_pictures
from quantui.models.tower import Tower
from quantui.sources.source import inspect_source
from tests.formats.gguf_cases import update_json
from tests.picture_models import PictureModel, asking, drawn

RED, BLUE, TALL = drawn("red"), drawn("blue"), drawn("green", (32, 64))
GREEDY = {"temperature": 0, "repetition_penalty": 1, "max_tokens": 6}
LEAD_IN = "1" * (PROMPT_CHUNK - 12)
QUESTION = "What do they show? " + LEAD_IN  # So that a pass begins after the pictures, at shifted positions.
TWO = [asking(LEAD_IN, RED, " and ", TALL, QUESTION)]
QUICK = ("idefics3", "gemma3", "gemma4", "qwen3_5", "llava")
GENERAL = ("qwen2_vl", "qwen2_5_vl")


def slow_unless(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: PictureModel(tmp_path_factory.mktemp(family), family))


def prompt(model, messages):
    return sequences_of(model._processor, 0, request_of(messages))[1][0].tokens


def error(given, wanted):
    """Of the worst token."""
    return float(((given - wanted).norm(dim=1) / wanted.norm(dim=1)).max())


def check_against(reference, model, tolerance, weights=None):
    reply, tokens = model.chat(TWO, **GREEDY), prompt(model, TWO)
    assert plain(tokens) == reference.inputs(TWO)["input_ids"][0].tolist()
    assert behind(tokens[PROMPT_CHUNK]) or not any(map(behind, tokens))  # Those that see each other span a chunk's end.
    wanted = reference.logits(TWO, reply.tokens, weights)
    assert error(model.logits(tokens + reply.tokens), wanted) < tolerance
    return reply.tokens, wanted[len(tokens) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("family", slow_unless(QUICK, FAMILIES))
def test_it_sees_what_transformers_sees(tiny, family):
    model = quantui.load(tiny(family).folder, context=4096)
    assert bool(model.general_path) == (family in GENERAL)
    drawn_tokens, greedy = check_against(tiny(family), model, 0.005)
    assert drawn_tokens == greedy


@pytest.mark.slow
@pytest.mark.parametrize("family", QUICK)
def test_so_does_the_general_path(tiny, family):
    drawn_tokens, greedy = check_against(tiny(family), quantui.load(tiny(family).folder, backend="torch"), 1e-3)
    assert drawn_tokens == greedy


@pytest.mark.parametrize("family", slow_unless(["gemma3"], ["idefics3", "gemma3", "gemma4", "qwen3_5"]))
def test_a_gguf_result_is_shown_pictures_through_its_mmproj(tiny, tmp_path, family):
    output = quantui.convert(tiny(family).folder, tmp_path / "gguf", format="gguf").output
    check_against(tiny(family), quantui.load(output), 0.01)
    projectors_in(output)[0].unlink()
    assert not takes_pictures(inspect_source(output))
    with pytest.raises(RequestError, match="no mmproj file"):
        quantui.load(output).chat(TWO)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"method": "gptq", "format": "compressed-tensors"}),
        ("idefics3", {"method": "awq", "format": "float"}),
        ("gemma3", {"method": "gptq", "format": "gptq"}),
        ("gemma4", {"method": "awq"}),
        ("qwen3_5", {"method": "gptq"}),
        ("llava", {"method": "rtn"}),
    ],
)
def test_quantizing_keeps_the_tower_and_the_basis_that_it_writes_in(tiny, tmp_path, family, options):
    settings = {"bits": 8, "group_size": 32, "samples": 4, "length": 64, "report": False}
    model = quantui.load(quantui.quantize(tiny(family).folder, tmp_path / "out", **settings, **options).output)
    check_against(tiny(family), model, 0.15)
    other = [asking(LEAD_IN, BLUE, " and ", TALL, QUESTION)]
    assert error(model.logits(prompt(model, other)), tiny(family).logits(TWO)) > 0.3


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_caches_batches_and_guesses_change_no_reply(tiny, family, monkeypatch):
    """Both families must run earlier tokens again when they go back: one has rings, and the other recurrences."""
    runs, run = [], Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, picture: runs.append(picture) or run(tower, picture))
    ending = "1" * 260
    chats = [[asking(picture, ending, last)] for picture, last in ((RED, "a"), (BLUE, "a"), (RED, "b"), (TALL, "a"))]
    chats += [[asking(RED, "one", BLUE, ending)], [asking(RED, "one", RED, ending)], [asking(RED, "one two")]]
    settings = {**GREEDY, "repetition_penalty": 1.1, "max_tokens": 10}
    alone, wanted = quantui.load(tiny(family).folder, speculation=False), []
    for chat in chats:
        alone._scheduler.release_caches()
        wanted.append(alone.chat(chat, **settings).tokens)
    assert runs == [RED, BLUE, TALL]

    model = quantui.load(tiny(family).folder, draft=tiny(family).folder)
    assert [model.chat(chat, **settings).tokens for chat in chats] == wanted
    assert [reply.tokens for reply in model.chat_many(chats, batch=3, **settings)] == wanted

    tokens, decoder = prompt(model, chats[4]), model._decoder
    whole = model.logits(tokens)
    back = max(at for at, token in enumerate(tokens) if token < 0) + 4
    assert decoder.reusable(0, back) < back
    assert torch.from_numpy(decoder.forward([Step(0, back, tokens[back : back + 1], 1)]))[0].equal(whole[back])


def test_the_cache_is_reused_for_the_same_picture_alone(tiny):
    model = quantui.load(tiny("idefics3").folder)

    def cached(picture):
        [sequence] = sequences_of(model._processor, 0, request_of([asking(picture, "What is it?")], **GREEDY))[1]
        return [output for _, output in model._finish([sequence], slots=1)][-1].cached_tokens

    tokens = prompt(model, [asking(RED, "What is it?")])
    before = next(at for at, token in enumerate(tokens) if token < 0)
    assert [cached(RED), cached(drawn("red")), cached(BLUE)] == [0, len(tokens) - 1, before]

    guesses = [token for token, _ in Lookup(tokens + tokens[: before - 2]).guesses()]
    assert guesses == tokens[before - 2 : before]
    with pytest.raises(QuantUIError, match="takes no pictures"):
        check_steps([Step(0, 0, tokens, 1)], 4096, 800)
    with pytest.raises(QuantUIError, match="outside the model's vocabulary"):
        model.logits([int(token) for token in tokens])


def test_only_the_template_writes_a_pictures_tokens(tiny, tmp_path):
    model = quantui.load(tiny("gemma3").folder)
    placeholder, start = model._processor.tokenizer.convert_tokens_to_ids(["<image>", "<begin>"])
    for parts in ([RED, "<begin><image>"], ["<beg", RED, "in>"], ["<ima", "ge>", RED]):
        tokens = plain(prompt(model, [asking(*parts), {"role": "assistant", "content": "<begin>"}, asking("<image>")]))
        assert (tokens.count(placeholder), tokens.count(start)) == (16, 1)

    prying = "{% for part in messages[0].content %}{{ part.text or part }}{% endfor %}<begin>"
    other = quantui.load(tiny("gemma3").folder, chat_template=prying)
    assert "{'type': 'image'}" in other._processor.tokenizer.decode(plain(prompt(other, [asking(RED, "a")])))

    RED.image().save(path := tmp_path / "red.png")
    by_path = [{"role": "user", "content": [{"type": "image", "image": path}]}]
    assert model.chat(by_path, **GREEDY).tokens == model.chat([asking(RED)], **GREEDY).tokens
    with pytest.raises(RequestError, match="not a data URL"):  # As the server and the page ask.
        prompt(model, by_path)


def test_a_long_chat_loses_its_earliest_pictures_unseen(tiny, monkeypatch):
    model, runs, run = quantui.load(tiny("gemma3").folder, context=64), [], Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, picture: runs.append(picture) or run(tower, picture))
    reply = model.chat([asking(BLUE, "a"), {"role": "assistant", "content": "b"}, asking(RED, "c")], **GREEDY)
    assert "left out: 2" in reply.notice
    assert reply.tokens == model.chat([asking(RED, "c")], **GREEDY).tokens
    with pytest.raises(RequestError, match="last picture alone takes 16 tokens"):
        model.chat([asking(*[TALL] * 4)])
    assert runs == [RED]


def test_text_is_answered_while_pictures_wait_for_the_tower(tiny, monkeypatch):
    answered, run = threading.Event(), Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, picture: answered.wait(60) and run(tower, picture))
    model, (ours, theirs) = quantui.load(tiny("idefics3").folder), Pipe()
    loop = WorkerLoop(theirs, model._processor, model._scheduler, "")
    threading.Thread(target=loop.run, daemon=True).start()
    for number, messages in enumerate([[asking(RED)]] * 5 + ["text"]):
        ours.send(("submit", number, request_of(messages, **GREEDY)))
    finished = []
    while len(finished) < 6 and ours.poll(30):
        finished += [number for number, event in ours.recv()[0] if getattr(event, "finish_reason", None)]
        if finished:
            answered.set()
    answered.set()
    ours.close()
    assert finished[:1] == [5]
    assert len(finished) == 6


def test_what_cannot_be_shown_is_refused(tiny, tiny_model, tmp_path):
    assert takes_pictures(inspect_source(tiny("qwen3_5").folder))
    assert not takes_pictures(inspect_source(tiny_model()))
    with pytest.raises(RequestError, match="takes only text"):
        quantui.load(tiny_model()).chat(TWO)
    with pytest.raises(RequestError, match="refuses a picture of 900 × 2 pixels"):
        quantui.load(tiny("qwen3_5").folder).chat([asking(Image.new("RGB", (900, 2)))])
    with pytest.raises(RequestError, match="a place for 0 of the 2 pictures"):
        quantui.load(tiny("idefics3").folder, chat_template="{{ messages[0].content }}").chat(TWO)

    folder = shutil.copytree(tiny("idefics3").folder, tmp_path / "copy")
    update_json(folder / "processor_config.json", image_seq_len=5)
    with pytest.raises(RequestError, match="have room for"):
        quantui.load(folder).chat(TWO)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(RequestError, match=r"image processor of .* cannot be loaded"):
        quantui.load(folder).chat(TWO)
