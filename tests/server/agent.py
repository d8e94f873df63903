"""A chat template with tools and reasoning, and a way to put words in the mouth of a model that has it."""

import weakref

from tests.tiny_models import byte_tokenizer

TOKENIZER = byte_tokenizer()
TEMPLATE = r"""
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for message in messages %}
    {{- "<|im_start|>" + message.role + "\n" }}
    {%- if message.reasoning_content %}{{ "<think>" + message.reasoning_content + "</think>" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + "}</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if reasoning_effort %}{{ "Effort: " + reasoning_effort }}{% endif %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}
{%- if enable_thinking is false and add_generation_prompt %}<think></think>{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives a city's weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = {"role": "user", "content": "Oslo or Köln?"}
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]
CALLING = (
    "<think>Ask twice.</think>Let me look."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
)
AFTER_THE_CALLS = [
    QUESTION,
    {
        "role": "assistant",
        "reasoning_content": "Ask twice.",
        "content": "Let me look.",
        "tool_calls": [{"function": {"name": "weather", "arguments": city}} for city in CITIES],
    },
    {"role": "tool", "content": "Snow"},
    {"role": "tool", "content": "Sun"},
]
# Few values, so that a random model soon ends.
SHORT = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def prompt_of(messages, tools=None, **variables):
    """As transformers writes it."""
    options = {"chat_template": TEMPLATE, "tokenize": False, "add_generation_prompt": True} | variables
    return TOKENIZER.apply_chat_template(messages, tools, **options)


class Script:
    """Stands in for the sampler alone. The template, the grammars and the parser are the engine's."""

    def __init__(self):
        self.reply, self.prompt = "Yes.", None
        self._left = weakref.WeakKeyDictionary()

    def draw(self, sampler, logits, history, allowed=None):
        if sampler not in self._left:
            self.prompt, self._left[sampler] = TOKENIZER.decode(history), iter(TOKENIZER.encode(self.reply))
        token = next(self._left[sampler], TOKENIZER.eos_token_id)
        return token if allowed is None or allowed[token] else int(allowed.argmax())
