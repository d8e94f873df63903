"""A field that would change the answer is obeyed or refused, and a large request holds up nobody else."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from quantui.sources.chat_template import ChatTemplate
from tests.server.test_api import HELLO, LETTERS, TOKENIZER, chat, complete, said
from tests.tiny_models import CHAT_TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on /v1/completions.

OWN = {"temperature": 1.4, "top_p": 0.8, "top_k": 9, "min_p": 0.05, "repetition_penalty": 1.2}
THINKER = (
    "{% for each in documents or [] %}{{ each.text }}{% endfor %}{{ messages[0].name }}"
    + CHAT_TEMPLATE
    + "{{ 'Effort: ' + reasoning_effort if reasoning_effort }}{{ '<think></think>' if enable_thinking is false }}"
)
START, END = 1, 2


@pytest.fixture(scope="module")
def client(serving, tiny_model):
    with serving(tiny_model()) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(serving, tiny_model, tmp_path_factory):
    """It has a template with variables, and settings of its own."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(THINKER)
    (folder / "generation_config.json").write_text(json.dumps(OWN | {"do_sample": True, "eos_token_id": END}))
    with serving(folder) as client:
        yield client


def test_settings_left_out_are_the_models_own(thinker, client):
    assert said(chat(thinker)) == said(chat(client, extra_body=OWN)) != said(chat(client))
    assert complete(thinker).choices == complete(client, extra_body=OWN).choices
    assert said(chat(thinker, top_p=1)) == said(chat(client, extra_body=OWN | {"top_p": 1})) != said(chat(thinker))


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
        ({"think": False}, {"enable_thinking": False}),
        ({"documents": [{"text": "Facts"}]}, {"documents": [{"text": "Facts"}]}),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ({"continue_final_message": True}, {"add_generation_prompt": False, "continue_final_message": True}),
        ({"messages": [HELLO[0] | {"name": "Ann"}]}, {}),
    ],
)
def test_the_template_gets_what_transformers_would_give_it(thinker, fields, variables):
    options = {"chat_template": THINKER, "add_generation_prompt": True} | variables
    expected = TOKENIZER.apply_chat_template(fields.get("messages", HELLO), **options)["input_ids"]
    found, same = chat(thinker, extra_body=fields), complete(thinker, expected)
    assert found.usage.prompt_tokens == len(expected) != chat(thinker).usage.prompt_tokens
    assert said(found) == [same.choices[0].text]


REFUSED = {
    "structured_outputs": {"structural_tag": "{}"},
    "grammar_lazy": True,
    "previous_response_id": "resp_1",
    "reasoning_format": "raw",
    "verbosity": "low",
    "documents": [{"text": "Facts"}],
    "chat_template": "{{ messages }}",
    "chat_template_kwargs": {"tools": [{"name": "f"}]},
    "system": "Be brief.",
    "mirostat": 2,
    "typical_p": 0.5,
    "use_beam_search": True,
    "bad_words": ["a"],
    "skip_special_tokens": False,
    "truncate_prompt_tokens": 4,
    "prompt_logprobs": 0,
    "stop_token_ids": [259],
}


@pytest.mark.parametrize("ask", [chat, complete])
def test_what_cannot_be_obeyed_is_refused_by_name(client, ask):
    for name, value in REFUSED.items():
        for body in ({name: value}, {"options": {name: value}}):
            with pytest.raises(openai.BadRequestError) as caught:
                ask(client, extra_body=body)
            assert caught.value.param == name


@pytest.mark.parametrize("field", [{"function_call": {"name": "f"}}, {"images": ["AAAA"]}, {"prefix": True}])
def test_so_is_a_field_of_a_message(client, field):
    with pytest.raises(openai.BadRequestError, match=f"{next(iter(field))} in a message"):
        chat(client, [*HELLO, {"role": "assistant", "content": None} | field])


def test_harmless_fields_and_neutral_values_pass(client):
    idle = {"grammar": "", "mirostat": 0, "typical_p": 1.0, "guided_json": None, "reasoning_effort": "none"}
    idle |= {"chat_template_kwargs": {"enable_thinking": False}, "logit_bias": [], "options": {"num_ctx": 8192}}
    idle |= {"store": False, "metadata": {"a": "b"}, "cache_prompt": True, "keep_alive": "5m", "repeat_last_n": 64}
    assert said(chat(client, extra_body=idle)) == said(chat(client))
    turns = [[*HELLO, {"role": "assistant"} | turn, *HELLO] for turn in ({"content": None, "tool_calls": []}, {})]
    empty = said(chat(client, [*HELLO, {"role": "assistant", "content": ""}, *HELLO]))
    assert [said(chat(client, each)) for each in turns] == [empty] * 2


@pytest.mark.parametrize("ask", [chat, complete])
def test_other_ways_to_give_a_length(client, ask):
    for fields in (
        {"max_tokens": 3.0},
        {"max_completion_tokens": 3},
        {"n_predict": 3},
        {"options": {"num_predict": 3}},
    ):
        assert ask(client, max_tokens=None, logit_bias=LETTERS, extra_body=fields).usage.completion_tokens == 3
    assert ask(client, max_tokens=-1, logit_bias=LETTERS).usage.total_tokens == 256


def test_a_seed_of_minus_one_is_a_new_one_each_time(client):
    assert said(chat(client, seed=-1, logit_bias=LETTERS)) != said(chat(client, seed=-1, logit_bias=LETTERS))


def test_other_ways_to_end_or_not(client):
    def length(token, **fields):
        return chat(client, logit_bias={str(token): 100}, extra_body=fields).usage.completion_tokens

    assert (length(END), length(END, min_tokens=5), length(END, ignore_eos=True)) == (0, 5, 12)
    assert (length(70), length(70, stop_token_ids=[70])) == (12, 0)


def test_a_special_token_as_a_stop_string(client, tiny_model):
    options = {"logit_bias": LETTERS | {str(START): 30}, "max_tokens": 40, "temperature": 2, "logprobs": 0}
    whole = complete(client, **options).choices[0]
    names = whole.logprobs.tokens
    at = names.index("<|im_start|>", 1)
    assert at == names.index("<|im_start|>") and len(whole.text) > at
    for stop, end in (("<|im_start|>", at), ("".join(names[at - 1 : at + 2]), at - 1)):
        cut = complete(client, stop=stop, **options).choices[0]
        assert (cut.text, cut.finish_reason) == (whole.text[:end], "stop")
    for never in ("<|im_start|>?", "im_start"):
        assert complete(client, stop=never, **options).choices[0].text == whole.text
    model, settings = quantui.load(tiny_model()), {"temperature": 100, "top_p": 1, "max_tokens": 200}
    tokens, seed = next(
        (tokens, seed) for seed in range(50) if START in (tokens := model.chat("Hi", seed=seed, **settings).tokens)
    )
    assert model.chat("Hi", seed=seed, stop="<|im_start|>", **settings).tokens == tokens[: tokens.index(START) + 1]


def test_a_special_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(client):
    typed, letters = ([{"role": "user", "content": text}] for text in ("<|im_end|>", "x" * 10))
    assert chat(client, typed).usage.prompt_tokens == chat(client, letters).usage.prompt_tokens
    assert complete(client, "<|im_end|>").usage.prompt_tokens == 1


def test_a_drawn_end_token_has_its_log_probability(client, tiny_model):
    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32), TOKENIZER.encode("Once")
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(4), [*prompt[1:], END]]
    choice = complete(client, echo=True, max_tokens=1, logprobs=1, logit_bias={str(END): 100}).choices[0]
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens) == ("Once", "stop", [*"Once", "<|im_end|>"])
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize("count", [5_000, 100_000])
def test_more_messages_than_could_fit_never_reach_the_template(client, monkeypatch, count):
    rendered = mock.Mock()
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.apply_chat_template", rendered)
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, extra_body={"messages": [{"role": "user", "content": "a"}] * count})
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    rendered.assert_not_called()


@pytest.mark.parametrize(
    ("ask", "fields", "words"),
    [
        (complete, {"prompt": [[1]] * 40 + [None]}, "over 32 choices"),
        (chat, {"chat_template_kwargs": {"a": [[{}] * 100] * 100}}, "over 10,000 values"),
        (chat, {"documents": [{}] * 10_001}, "over 10,000 values"),
    ],
)
def test_other_long_lists_are_refused_before_their_items_are_looked_at(client, ask, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(client, extra_body=fields)


def test_others_are_answered_while_a_prompt_is_tokenized(client, monkeypatch):
    begun, done, encode = threading.Event(), threading.Event(), ChatTemplate.encode_within

    def slow(*arguments):
        begun.set()
        assert done.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(ChatTemplate, "encode_within", slow)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(chat, client)
        assert begun.wait(60)
        assert complete(client).choices and not waiting.done()
        done.set()
        assert waiting.result().choices
