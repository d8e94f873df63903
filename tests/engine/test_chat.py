import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from quantui.core.errors import QuantUIError
from quantui.engine.bench import bench
from quantui.engine.detokenizer import Detokenizer, StopStrings, TokenBytes
from quantui.engine.model import load
from quantui.engine.reply import Sampling
from quantui.engine.sampler import Sampler
from tests.tiny_models import byte_tokenizer


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model(), context=128)


@pytest.fixture
def passes(model, monkeypatch):
    """The number of tokens in each forward pass."""
    decoder, counts = model._decoder, []
    forward = decoder.forward
    monkeypatch.setattr(
        decoder, "forward", lambda steps: counts.append(sum(len(step.tokens) for step in steps)) or forward(steps)
    )
    model._switch_to([], slots=0)
    return counts


def test_a_real_model_says_what_transformers_says(smollm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = load(smollm).chat(question, temperature=0, repetition_penalty=1.1, max_tokens=10)
    inputs = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reference = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = reference.generate(**inputs, do_sample=False, repetition_penalty=1.1, max_new_tokens=10)
    assert reply.tokens == [token for token in expected[0, reply.prompt_tokens :].tolist() if token != 2]
    assert "Paris" in reply.text


def test_replies_accumulate_and_only_the_last_is_finished(model):
    replies = list(model.stream("Hi", max_tokens=9, temperature=0))
    assert [len(reply.tokens) for reply in replies] == list(range(1, 10))
    assert [reply.finish_reason for reply in replies] == [None] * 8 + ["length"]
    assert "".join(reply.delta for reply in replies) == replies[-1].text


def test_seeds_repeat_even_when_streams_take_turns(model):
    alone = [model.chat(prompt, max_tokens=12, seed=1).tokens for prompt in ("One", "Two")]
    *_, together = zip(*(model.stream(prompt, max_tokens=12, seed=1) for prompt in ("One", "Two")), strict=True)
    assert [reply.tokens for reply in together] == alone
    assert model.chat("One", max_tokens=12, seed=2).tokens != alone[0]


def test_closing_stops_and_the_next_turn_reuses_the_prefix(model, passes):
    chat = [{"role": "user", "content": "Hello there"}]
    stream = model.stream(chat, temperature=0)
    first = next(stream)
    stream.close()
    assert passes == [first.prompt_tokens]
    second = model.chat(
        [*chat, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Go"}], max_tokens=1
    )
    assert passes[1:] == [second.prompt_tokens - first.prompt_tokens]


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_a_batch_says_what_each_would_say_alone(model, passes, batch):
    prompts = ["One", "Two " * 25, "你好", [{"role": "user", "content": "x" * 102}], "One"]
    alone = [model.chat(prompt, max_tokens=12, seed=1) for prompt in prompts]
    assert len({len(reply.tokens) for reply in alone}) > 1
    passes.clear()
    together = model.chat_many(prompts, batch=batch, max_tokens=12, seed=1)
    assert [(reply.tokens, reply.text, reply.finish_reason) for reply in together] == [
        (reply.tokens, reply.text, reply.finish_reason) for reply in alone
    ]
    assert len(passes) <= 14 * -(-len(prompts) // batch)


def test_a_batch_is_checked_before_any_work(model, passes):
    assert model.chat_many([]) == []
    for prompts, options, cause in (("Hi", {}, "a list"), (["Hi", " "], {}, "empty"), (["Hi"], {"batch": 0}, "batch")):
        with pytest.raises(QuantUIError, match=cause):
            model.chat_many(prompts, **options)
    assert passes == []


def test_speeds_leave_out_the_consumer(model, monkeypatch):
    clock = [0.0]

    def tick():
        clock[0] += 0.5
        return clock[0]

    monkeypatch.setattr("quantui.engine.scheduler.perf_counter", tick)
    monkeypatch.setattr("quantui.engine.sequence.perf_counter", tick)
    for reply in model.stream("Hi", max_tokens=4, temperature=0):
        clock[0] += 100
        assert (reply.tokens_per_second, reply.time_to_first_token) == (2, 0.5)


def test_stop_tokens_come_from_the_generation_config_too(model, tiny_model, tmp_path):
    tokens = model.chat("Hi", max_tokens=5, temperature=0).tokens
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tokens[3]]}))
    reply = load(folder).chat("Hi", temperature=0)
    assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(tokens[3])], "stop")


def test_characters_are_never_split():
    tokenizer = byte_tokenizer()
    tokens, stream = tokenizer.encode("é 你好 🙂 好")[:-1], Detokenizer(tokenizer)
    deltas = [stream.add([token], last=count == len(tokens)) for count, token in enumerate(tokens, 1)]
    assert [delta for delta in deltas if delta] == list("é 你好 🙂 ")


def test_a_long_chat_loses_its_earliest_turns(model):
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": ("user", "assistant")[index % 2], "content": f"Turn {index}"} for index in range(21)]
    reply = model.chat([system, *turns], temperature=0)
    assert "left out: 18" in reply.notice
    assert reply.tokens == model.chat([system, *turns[18:]], temperature=0).tokens
    assert reply.prompt_tokens + len(reply.tokens) <= 128


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        pytest.param("x" * 128, "too long", id="long"),
        pytest.param("x" * 10**7, "too long", id="huge"),
        pytest.param("\udc80", "not text", id="surrogate"),
        (" ", "empty"),
        ([], "empty"),
        (None, "not a conversation"),
        ([{"role": "user"}], "not a conversation"),
    ],
)
def test_bad_prompts_are_refused_before_iterating(model, messages, cause):
    with pytest.raises(QuantUIError, match=cause):
        model.stream(messages)


@pytest.mark.parametrize(
    "setting",
    [{"max_tokens": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": 1.5}, {"seed": -1}],
)
def test_bad_settings_are_refused(model, setting):
    with pytest.raises(QuantUIError, match="cannot be"):
        model.stream("Hi", **setting)


@pytest.mark.parametrize("tokens", [[], [-1], [259], [0] * 129])
def test_bad_tokens_are_refused(model, tokens):
    with pytest.raises(QuantUIError, match="token"):
        model.logits(tokens)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 0, 0.9), (2.0, 5, 0.8), (1.0, 0, 1e-6)]
)
def test_sampling_follows_transformers(temperature, top_k, top_p):
    logits = 2 * torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    scores = logits
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=0))
    found = np.bincount([sampler.draw(logits[0].numpy(), []) for _ in range(4000)], minlength=30) / 4000
    assert np.abs(found - expected).max() < 0.025
    assert not found[expected == 0].any()


def test_damaged_logits_are_reported():
    with pytest.raises(QuantUIError, match="not a number"):
        Sampler(Sampling()).draw(np.array([1, np.nan], np.float32), [])


def test_bench_computes_every_token_that_it_counts(tiny_model, monkeypatch):
    passes = []
    monkeypatch.setattr(
        "quantui.backends.transformers_decoder.TransformersDecoder.forward",
        lambda _, steps: passes.append([(step.position, len(step.tokens)) for step in steps]),
    )
    bench(tiny_model(), prompt_tokens=20, new_tokens=2, depth=7, batch=2, backend="torch")
    assert passes == [[(0, 7)], [(0, 7)], [(7, 1)] * 2, [(8, 1)] * 2, [(7, 20)]]
    with pytest.raises(QuantUIError, match="Lower the depth"):
        bench(tiny_model(), depth=4096)


def test_a_stop_string_cuts_the_text(model):
    text = model.chat("Hi", max_tokens=40, seed=3).text
    stop = text[6:9]
    for given in (stop, ["never said", stop]):
        reply = model.chat("Hi", max_tokens=40, seed=3, stop=given)
        assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")


def test_text_that_may_begin_a_stop_string_is_held_back():
    stops = StopStrings(["aab", "END"], {})
    assert [stops.release(piece, 0, False) for piece in ("xa", "a", "aE", "Na", "abc")] == ["x", "", "aaa", "EN", ""]
    assert stops.met


def test_a_vocabulary_with_word_marks_and_byte_tokens_is_spelled_right():
    names = ["<unk>", "▁a", "▁time", *(f"<0x{byte:02X}>" for byte in "é".encode())]
    inner = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    assert list(map(TokenBytes(tokenizer), [2, 3, 4, 99])) == [b" time", b"\xc3", b"\xa9", b""]
    for continues, text in ((False, "timeé"), (True, " timeé")):
        assert Detokenizer(tokenizer, continues=continues).add([2, 3, 4], last=True) == text


def test_a_review_scores_a_given_reply_and_spares_the_cache(model, tiny_model, passes):
    first = model.chat("Hi", max_tokens=20, seed=1)
    scores = model.review("Hi", first.tokens, 20)
    prompt = byte_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    tokens = torch.tensor([prompt["input_ids"] + first.tokens])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)(tokens).logits
    expected = logits[0, first.prompt_tokens - 1 : -1].log_softmax(-1)
    np.testing.assert_allclose([score.logprob for score in scores], expected[range(20), first.tokens], atol=0.01)
    np.testing.assert_allclose([score.top[0].logprob for score in scores], expected.amax(-1), atol=0.01)
    assert "".join(score.text for score in scores) == first.text
    passes.clear()
    model.chat("Hi", max_tokens=1)
    assert passes == [1]
