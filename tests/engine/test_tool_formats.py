"""Each family's tool calls and reasoning, on its published template. What the template writes must be read back."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

from tests.engine.scripted import VOCAB, Scripted
from tests.kernels.paths import unavailable

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where.", "maxLength": 40},
        "days": {"type": "integer", "description": "How many.", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "description": "A postcode.", "maxLength": 5},
        "exact": {"type": "boolean", "description": "Whether exact."},
        "more": {
            "type": "object",
            "description": "Options.",
            "properties": {"hours": {"type": "array", "items": {"type": "integer"}, "maxItems": 3}},
        },
        "unit": {"type": "string", "description": "Of heat.", "enum": ["C", "F"]},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "forecast_now", "description": "Now.", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"city": 'São "Paulo", {a}\n<b>)', "days": 3, "code": "12345", "exact": True, "more": {"hours": [6, 18]}}
CALLS = [("forecast", ARGUMENTS), ("forecast_now", {}), ("forecast", {"city": "", "days": 1})]
QUESTION = [{"role": "user", "content": "Weather?"}]

# With the token that ends a turn of calls, the tag at which such a turn's calls begin, and whether it may hold several.
FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", "<tool_call>", True),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", "<tool_call>", True),
    "Qwen3-Coder": ("<|im_end|>", "<tool_call>", True),
    "Qwen3.5-4B": ("<|im_end|>", "<tool_call>", True),
    "ibm-granite-granite-4.0": ("<|end_of_text|>", "<tool_call>", True),
    "google-gemma-4-31B-it": ("<|tool_response>", "<|tool_call>", True),
    "openai-gpt-oss-120b": ("<|call|>", " to=", False),
    "meta-llama-Llama-3.2-3B-Instruct": ("<|eot_id|>", '{"name"', False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", "[TOOL_CALLS]", True),
    "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", "[TOOL_CALLS]", True),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("</s>", "[TOOL_CALLS]", True),
    "deepseek-ai-DeepSeek-V3.1": ("<｜end▁of▁sentence｜>", "<｜tool▁calls▁begin｜>", True),
    "deepseek-ai-DeepSeek-V3.2": ("<｜end▁of▁sentence｜>", "<｜DSML｜function_calls>", True),
    "deepseek-ai-DeepSeek-V4": ("<｜end▁of▁sentence｜>", "<｜DSML｜tool_calls>", True),
    "GLM-4.6": ("<|observation|>", "<tool_call>", True),
    "GLM-4.7-Flash": ("<|observation|>", "<tool_call>", True),
    "moonshotai-Kimi-K2": ("<|im_end|>", "<|tool_calls_section_begin|>", True),
    "LFM2.5-8B-A1B": ("<|im_end|>", "<|tool_call_start|>", True),
    "MiniMax-M2": ("[e~[", "<minimax:tool_call>", True),
    "ByteDance-Seed-OSS": ("<seed:eos>", "<seed:tool_call>", True),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("<|im_end|>", "<tool_call>", True),
    "Apertus-8B-Instruct": ("<|assistant_end|>", "<|tools_prefix|>", True),
}


@pytest.fixture(scope="module")
def family(tiny_model):
    folder, made = tiny_model(vocab_size=VOCAB), {}
    templates = (
        Path(os.environ.get("QUANTUI_TEST_CONVERTER") or unavailable("QUANTUI_TEST_CONVERTER is not set"))
        / "models"
        / "templates"
    )

    def make(name, end=None, **options):
        if (key := f"{name}{options}") not in made:
            template = (templates / f"{name}.jinja").read_text()
            made[key] = Scripted(folder, template, end or FAMILIES[name][0], **options)
        return made[key]

    return make


def turn_of(calls):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ],
    }


def as_published(model, name, calls):
    """The calls as transformers renders them, after the end of any reasoning that the prompt has opened."""
    end, first, _ = FAMILIES[name]
    render = model.tokenizer.apply_chat_template
    turn = render([*QUESTION, turn_of(calls)], TOOLS, tokenize=False).rpartition("Weather?")[2]
    opened = render(QUESTION, TOOLS, tokenize=False, add_generation_prompt=True).rstrip().endswith("<think>")
    return "</think>\n\n" * opened + turn[turn.index(first) :].partition(end)[0]


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("tags", [None, ()], ids=["tokens", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(family, name, tags):
    model, calls = family(name, tags=tags), CALLS if FAMILIES[name][2] else CALLS[:1]
    if name.startswith("LFM"):  # Its template does not escape strings, as the model's Python does.
        calls = [("forecast", ARGUMENTS | {"city": 'São "Paulo", {a})'}), *calls[1:]]
    script = as_published(model, name, calls)
    replies = model.stream(script, QUESTION, tools=TOOLS)
    assert (calls_of(replies[-1]), replies[-1].text, replies[-1].finish_reason) == (calls, "", "tool_calls")
    assert model.tokenizer.decode(replies[-1].tokens).strip() == script.strip()
    assert len({reply.tool_calls[0].arguments for reply in replies if reply.tool_calls}) > len(ARGUMENTS)
    assert len({call.id for call in replies[-1].tool_calls}) == len(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_babbling_model_that_must_call_gives_valid_arguments(family, name):
    model, checked = family(name), 0
    for seed in range(3):
        settings = {"tool_choice": "forecast", "reasoning": False, "temperature": 1, "seed": seed}
        reply = model.says(None, QUESTION, tools=TOOLS, **settings)
        if reply.finish_reason == "tool_calls":
            [(called, arguments)] = calls_of(reply)
            jsonschema.validate(arguments, PARAMETERS)
            checked += (called, reply.text) == ("forecast", "")
    assert checked == 3


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_and_results_go_back_as_transformers_renders_them(family, name):
    model, turn = family(name), turn_of(CALLS[:2] if FAMILIES[name][2] else CALLS[:1])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": f"Result {number}"}
        for number, call in enumerate(turn["tool_calls"])
    ]
    expected = model.tokenizer.apply_chat_template(
        [*QUESTION, turn, *results], TOOLS, tokenize=False, add_generation_prompt=True
    )
    # As OpenAI's clients send them: long ids, arguments in a string, no content and no names.
    sent = json.loads(json.dumps([*QUESTION, turn | {"content": None}, *results]).replace("call0000", "call_long_id_"))
    for call, result in zip(sent[1]["tool_calls"], sent[2:], strict=True):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        del result["name"]
    model.says("Fine", sent, tools=TOOLS, max_tokens=1)
    if "V3.1" in name:  # Its template leaves the tools to the system prompt.
        assert "The weather." in model.prompt
        assert model.prompt.partition("Weather?")[2] == expected.partition("Weather?")[2]
    else:
        assert model.prompt == expected


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "meta-llama-Llama-3.2-3B-Instruct"])
def test_a_template_that_takes_one_call_at_a_time_loses_none(family, name):
    results = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": f"Result {n}"} for n in (1, 0)]
    family(name).says("Fine", [*QUESTION, turn_of(CALLS[:2]), *results], tools=TOOLS, max_tokens=1)
    said = family(name).prompt.partition("Weather?")[2]
    assert said.index("forecast_now") < said.index("Result 1") < said.index("Paulo") < said.index("Result 0")


@pytest.mark.parametrize(
    ("name", "end", "tags", "script"),
    [
        (
            "LFM2-8B-A1B",
            "<|im_end|>",
            ("<|tool_call_start|>", "<|tool_call_end|>"),
            '<|tool_call_start|>[forecast(city="Oslo", days=2)]<|tool_call_end|>',
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            "<|end_of_text|>",
            (),
            '<|tool_call|>[{"name": "forecast", "arguments": {"city": "Oslo", "days": 2}}]',
        ),
        (
            "Kimi-K2-Instruct",
            "<|im_end|>",
            (),
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.forecast:0<|tool_call_argument_begin|>"
            '{"city": "Oslo", "days": 2}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        *(
            (name, end, (), '<tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>')
            for name, end in [
                ("HuggingFaceTB-SmolLM3-3B", "<|im_end|>"),
                ("google-gemma-2-2b-it", "<end_of_turn>"),
                ("microsoft-Phi-3.5-mini-instruct", "<|end|>"),
            ]
        ),
    ],
)
def test_a_template_that_writes_no_calls_still_has_the_whole_loop(family, name, end, tags, script):
    model = family(name, end, also=tags)
    reply = model.says(script, QUESTION, tools=TOOLS)
    assert "The weather." in model.prompt
    assert calls_of(reply) == [("forecast", {"city": "Oslo", "days": 2})]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Snow"}
    assert model.says("Cold", [*QUESTION, reply.message, result], tools=TOOLS).text == "Cold"
    assert str(reply.tokens)[1:-1] in str(model.decoder.prompt)  # With its tags as tokens, and not spelled out.
    assert "Snow" in model.prompt.rpartition(script)[2]


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHm.\n</think>\n\nYes."),
        ("Qwen3.5-4B", "Hm.\n</think>\n\nYes."),
        ("GLM-4.6", "\n<think>Hm.</think>\nYes."),
        ("GLM-4.7-Flash", "Hm.</think>Yes."),
        ("deepseek-ai-DeepSeek-V3.1", "Hm.</think>Yes."),
        ("MiniMax-M2", "Hm.\n</think>\n\nYes."),
        ("ByteDance-Seed-OSS", "<seed:think>Hm.</seed:think>Yes."),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Yes."),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
    ],
)
def test_reasoning_is_kept_apart_is_free_under_a_constraint_and_can_be_switched_off(family, name, script):
    model = family(name)
    for constraint in ({}, {"regex": r"Yes\.|No\."}):
        reply = model.says(script, reasoning=True, **constraint)
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Yes.", "stop")
    assert model.says(script, reasoning=False, max_tokens=60).reasoning == ""
    cut = model.says(script.replace("Hm.", "Hm. " * 50), reasoning=True, reasoning_budget=12, regex="Yes|No")
    assert 0 < len(cut.reasoning) <= 12
    assert cut.text in ("Yes", "No")


def test_gpt_oss_calls_as_the_model_writes_them_after_reasoning_and_a_preamble(family):
    again = "<|end|><|start|>assistant<|channel|>commentary"
    script = f"<|channel|>analysis<|message|>Hm.{again}<|message|>Wait.{again}"
    script += " to=functions.forecast_now <|constrain|>json<|message|>{}"
    reply = family("openai-gpt-oss-120b", also=("<|constrain|>",)).says(script, tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", "Wait.", [("forecast_now", {})])


def test_a_llama_answer_in_json_is_no_call(family):
    reply = family("meta-llama-Llama-3.2-3B-Instruct").says('{"name": "Ada"}', tools=TOOLS)
    assert (reply.text, reply.tool_calls) == ('{"name": "Ada"}', [])
