"""Finished turns, made without a model."""

import json
from dataclasses import replace

from PIL import Image

from quantui.core.pictures import Picture
from quantui.engine.reply import CHAT_DEFAULTS, Reply, Sampling, ToolCall
from quantui.engine.worker import WorkerMemory
from quantui.jobs.conversation import Answer, ChatModel, Turn

HOSTILE = r"""<script>window.ran = 1</script><img src="/leak/1" onerror="window.ran = 1">
<iframe src="/leak/2"></iframe><style>@import "/leak/3";</style><link rel="prefetch" href="/leak/4">

![a](https://example.invalid/leak/5) ![b](/leak/6) ![c][far] ![d](data:image/svg+xml,<svg/onload=ran=1>)
[e](javascript:ran=1) [f](JaVa&#83;cript:ran=1) <javascript:ran=1> [g](data:text/html,x) [h](//example.invalid/leak/7)
[i](/leak/8) [safe](https://example.invalid/a?b="c "\" onclick=\"ran=1") [mail](mailto:a@example.invalid)
${window.ran = 1} {{value}} `<b>` \(<img src=/leak/9>\) <button data-event="release">x</button>

| <svg onload="ran=1"> | b |
| --- | --: |
| `|` | <a href="/leak/10">c</a> |

```"><img/src=/leak/11>
</code></pre><img src=/leak/12>
```

[far]: https://example.invalid/leak/13
"""


def turn_of(prompt, *texts, name="model", system=""):
    messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
    sampling = Sampling(seed=7).filled(CHAT_DEFAULTS)

    def answer(text):
        figures = {"tokens_per_second": 12.5, "time_to_first_token": 0.25, "prompt_tokens": 3}
        reply = Reply(
            text=text, delta="", tokens=[5, 6], finish_reason="stop", backend="avx2", sampling=sampling, **figures
        )
        return Answer(name, ChatModel("/srv/model"), messages, reply=reply, memory=WorkerMemory(10**9), done=True)

    return Turn(messages, Sampling(seed=7), dict(enumerate(map(answer, texts))))


def with_reply(turn, side=0, **changes):
    turn.answers[side].reply = replace(turn.answers[side].reply, **changes)
    return turn


def calling(turn, *cities_by_side):
    """Each side asks for the weather in its cities."""
    for side, cities in enumerate(cities_by_side):
        calls = [ToolCall(f"id{side}{n}", "weather", json.dumps({"city": city})) for n, city in enumerate(cities)]
        with_reply(turn, side, tool_calls=calls, finish_reason="tool_calls" if calls else "stop")
    return turn


def picture_of(colour):
    return Picture.from_image(Image.new("RGB", (640, 480), colour))
