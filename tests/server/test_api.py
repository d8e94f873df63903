"""The API as the `openai` client sees it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantui.backends import native
from quantui.engine.model import load
from tests.tiny_models import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.

HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = byte_tokenizer()
LETTERS = {str(token): 30 for token in TOKENIZER.encode("abcdefgh")}


@pytest.fixture(scope="module")
def client(serving, tiny_model):
    with serving(tiny_model()) as client:
        yield client


@pytest.fixture(scope="module")
def reference(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 12, "seed": 1} | options)


def complete(client, prompt="Once", **options):
    if options.get("stream") or (options.get("echo") and "logprobs" in options):
        # The client's types forbid the nulls that the API has in an unfinished chunk, and for a first token.
        client = client.copy()
        client._strict_response_validation = False
    return client.completions.create(model="tiny", prompt=prompt, **{"max_tokens": 12, "seed": 1} | options)


def said(response):
    return [choice.message.content for choice in response.choices]


def test_the_model_is_listed_and_answers_to_any_name(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert client.chat.completions.create(model="gpt-4o", messages=HELLO, max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("owner/other")
    assert caught.value.code == "model_not_found"


def test_a_response_says_what_ran_and_is_the_same_whole_or_streamed_with_guesses(client, tiny_model, cheap_guesses):
    options = {"temperature": 0, "max_tokens": 100}
    plain = load(tiny_model(), speculation=False).chat(HELLO, **options)
    whole, chunks = chat(client, **options), list(chat(client, stream=True, **options))
    assert said(whole) == ["".join(chunk.choices[0].delta.content or "" for chunk in chunks)] == [plain.text]
    for engine in (whole.engine, chunks[-1].engine):
        assert (engine["backend"], engine["general_path"]) == (plain.backend, "")
        assert 0 < engine["accepted_tokens"] <= engine["drafted_tokens"]


def test_a_reply_is_the_one_that_the_python_api_gives(client, tiny_model):
    expected = load(tiny_model()).chat(HELLO, max_tokens=12, seed=1, temperature=0.8, top_p=0.9, top_k=40)
    response = chat(client, temperature=0.8, top_p=0.9, extra_body={"top_k": 40})
    usage = response.usage
    assert (said(response), response.choices[0].finish_reason) == ([expected.text], "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert usage.total_tokens == expected.prompt_tokens + 12


def test_a_stream_adds_up_to_the_whole_response(client):
    options = {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert len(set(said(whole))) == 3
    for expected in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == expected.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == expected.message.content
        assert [entry for each in own[1:] for entry in each.logprobs.content] == expected.logprobs.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [expected.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_the_clients_own_stream_helper_works(client):
    with client.chat.completions.stream(model="tiny", messages=HELLO, max_tokens=12, seed=1) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == said(chat(client))[0]


def test_other_spellings_of_a_request_get_the_same_reply(client):
    expected = said(chat(client, [{"role": "system", "content": "Be\nbrief"}, *HELLO], max_tokens=5))
    parts = [{"type": "text", "text": text} for text in ("Be", "brief")]
    messages = [{"role": "developer", "content": parts, "name": "me"}, *HELLO]
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "me", "stop": None, "temperature": None}
    assert said(chat(client, messages, max_tokens=None, max_completion_tokens=5, **idle)) == expected


def test_seeds_hold_among_other_requests(client):
    prompts = [[{"role": "user", "content": "word " * count}] for count in (1, 40, 3, 20, 9, 40)]
    alone = [said(chat(client, prompt, seed=-5)) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: said(chat(client, prompt, seed=-5)), prompts)) == alone
    assert said(chat(client, prompts[0], seed=6)) != alone[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_reply_and_none_of_it_shows(client, stream):
    options = {"logit_bias": LETTERS, "max_tokens": 30, "temperature": 2}
    text = complete(client, **options).choices[0].text
    response = complete(client, stop=[text[3:6] + "?", text[10:14]], stream=stream, **options)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(text[10:14])]
    assert choices[-1].finish_reason == "stop"
    assert complete(client, stop=text[-2:] + "?", **options).choices[0].text == text


def test_an_end_token_stops_and_a_full_context_cuts_short(client):
    ended = chat(client, logit_bias={str(TOKENIZER.eos_token_id): 100}, logprobs=True)
    assert (said(ended), ended.choices[0].finish_reason, ended.choices[0].logprobs.content) == ([""], "stop", [])
    cut = complete(client, "x" * 250, max_tokens=1000, logit_bias=LETTERS)
    assert (cut.usage.total_tokens, cut.choices[0].finish_reason) == (256, "length")


def test_penalties_follow_openais_formula(client, reference):
    tokens, counts = TOKENIZER.encode("Once"), torch.zeros(len(TOKENIZER))
    bias = counts.index_fill(0, torch.tensor(list(map(int, LETTERS))), 30)
    for _ in range(20):
        tokens.append(int((reference(tokens)[-1] + bias - 0.2 * counts + 0.4 * (counts > 0)).argmax()))
        counts[tokens[-1]] += 1
    options = {"temperature": 0, "max_tokens": 20, "logit_bias": LETTERS, "echo": True}
    found = complete(client, frequency_penalty=0.2, presence_penalty=-0.4, **options).choices[0].text
    assert found == TOKENIZER.decode(tokens) != complete(client, **options).choices[0].text


def test_echoed_log_probabilities_are_those_of_transformers(client, reference):
    prompt = "The quick brown fox. " * 8  # Several passes.
    complete(client, prompt)  # A cached prefix must not hide its rows.
    choice = complete(client, prompt, echo=True, logprobs=3, max_tokens=4, logit_bias=LETTERS).choices[0]
    found, tokens = choice.logprobs, TOKENIZER.encode(choice.text)
    expected = reference(tokens)[:-1]
    assert (found.tokens, found.text_offset) == (list(choice.text), list(range(len(prompt) + 4)))
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(found.token_logprobs[1:], expected[range(len(expected)), tokens[1:]], atol=0.01)
    np.testing.assert_allclose([[*top.values()][:3] for top in found.top_logprobs[1:]], expected.topk(3)[0], atol=0.01)
    assert all(token in top for token, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True))


def test_prompts_may_be_several_and_may_be_tokens(client):
    texts = ["你好", "<|im_start|>Hi"]
    alone = [choice.text for text in texts for choice in complete(client, text, n=2, echo=True).choices]
    together = complete(client, list(map(TOKENIZER.encode, texts)), n=2, echo=True)
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(alone))
    assert together.usage.prompt_tokens == 9
    scored = complete(client, texts, echo=True, max_tokens=0, logprobs=0).choices
    assert [choice.text for choice in scored] == texts
    assert [choice.logprobs.text_offset for choice in scored] == [[0, 0, 0, 1, 1, 1], [0, 12, 13]]


def test_the_next_turn_reuses_the_last_ones_cache(client):
    question = [{"role": "user", "content": "A question that no other test asks"}]
    first = chat(client, question, logit_bias=LETTERS)
    second = chat(client, [*question, {"role": "assistant", "content": said(first)[0]}, *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


AUDIO = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}]


@pytest.mark.parametrize(
    ("ask", "options", "param", "words"),
    [
        (chat, {"messages": []}, "messages", "list of messages"),
        (chat, {"messages": AUDIO}, "messages", r"at messages\[0\].content\[0\]\..*Audio"),
        (chat, {"messages": [{"role": "tool", "content": "1"}]}, "messages", "tool_call_id"),
        (chat, {"messages": [{"role": "user", "content": " "}]}, "messages", "empty"),
        (chat, {"messages": HELLO * 30, "stream": True}, "messages", "context length of 256"),
        (chat, {"functions": [{"name": "f"}]}, "functions", "Use tools"),
        (chat, {"temperature": 2.5}, "temperature", "from 0 to 2"),
        (chat, {"max_tokens": 0}, "max_tokens", "above 0"),
        (chat, {"n": True}, "n", "whole number"),
        (chat, {"top_logprobs": 2}, "top_logprobs", "Set logprobs"),
        (chat, {"stop": ["x"] * 33}, "stop", "up to 32"),
        (chat, {"logit_bias": {"259": 1}}, "logit_bias", "vocabulary"),
        (chat, {"logit_bias": {"word": 1}}, "logit_bias", "token ids"),
        (complete, {"prompt": ""}, "prompt", "not empty"),
        (complete, {"prompt": [1, -1]}, "prompt", "vocabulary"),
        (complete, {"prompt": [1] * 256}, "prompt", "context length"),
        (complete, {"prompt": "x" * 10**6}, "prompt", "context length"),
        (complete, {"prompt": ["x"] * 17, "n": 2}, "prompt", "32 choices"),
        (complete, {"max_tokens": 0}, "max_tokens", "echo"),
        (complete, {"extra_body": {"tools": [{"name": "f"}]}}, "tools", "not support"),
        (complete, {"extra_body": {"thinking_budget": 5}}, "thinking_budget", "not support"),
        (complete, {"suffix": "end"}, "suffix", "not support"),
    ],
)
def test_a_bad_request_names_its_parameter(client, ask, options, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        ask(client, **options)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert (caught.value.code == "context_length_exceeded") == ("context" in words)


def test_a_real_quantized_model_scores_and_spells_as_transformers_does(serving, smollm, monkeypatch):
    """Its blocks stay float, so that what is measured is the rounded head."""
    head = native.OutputHead
    monkeypatch.setattr(native, "OutputHead", lambda *arguments: head(*arguments[:5], 4, arguments[6]))
    monkeypatch.setenv("QUANTUI_WEIGHT_CACHE", "0")
    tokenizer, prompt = AutoTokenizer.from_pretrained(smollm), "The capital of France is walrus, 他说 quietly"
    tokens = tokenizer.encode(prompt)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    with serving(smollm) as client:
        found = complete(client, prompt, echo=True, max_tokens=0, logprobs=5).choices[0].logprobs
        question = [{"role": "user", "content": "Repeat this: 你好，世界"}]
        chunks = [chunk.choices[0] for chunk in chat(client, question, temperature=0, logprobs=True, stream=True)][1:]
    np.testing.assert_allclose(found.token_logprobs[1:], expected[range(len(expected)), tokens[1:]], atol=0.03)
    np.testing.assert_allclose([[*top.values()][:5] for top in found.top_logprobs[1:]], expected.topk(5)[0], atol=0.03)
    text = "".join(chunk.delta.content or "" for chunk in chunks)
    raw = bytes(itertools.chain(*(entry.bytes for chunk in chunks for entry in chunk.logprobs.content)))
    assert "你好" in text == raw.decode(errors="ignore")


def test_a_family_that_transformers_runs_is_served_alike(serving, tiny_model):
    """Its window is shorter than the prompts, so a slot's cache cannot simply be cut back to a shared opening."""
    folder = tiny_model("gemma2", sliding_window=8)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    prompts = [TOKENIZER.encode(f"They all begin in the same way, {end}") for end in ("then", "part", "for good")]
    with serving(folder) as client, torch.no_grad():
        for some in (prompts[:2], prompts):
            choices = complete(client, some, max_tokens=4, logprobs=0, logit_bias=LETTERS).choices
            for prompt, choice in zip(some, choices, strict=True):
                reply = TOKENIZER.encode(choice.text)
                expected = model(torch.tensor([prompt + reply])).logits[0, -5:-1].log_softmax(-1)[range(4), reply]
                np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, atol=0.01)
