"""`quantui serve` under many `openai` clients on loopback: the gain from shared batches, then errors and memory.

python benchmarks/soak.py MODEL [--clients 32] [--seconds 300]
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import openai
import psutil
from measure import Target, judge_targets, print_table
from serving import serving

from quantui.engine.worker import MAX_RUNNING

QUESTIONS = (
    "Name a river.",
    "用中文介绍一下你自己。",
    "Summarize this. " + "The tide came in, and went out again. " * 4,
)
VARIANTS = 300
SHARE_HANGING_UP = 0.15
PATIENCE_SECONDS = 240


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    answers: dict[int, dict[int, str]] = field(default_factory=dict)
    """By variant, the first that came. Every request has a seed, so later ones must be the same."""


def request_for(variant: int) -> dict[str, Any]:
    draw = random.Random(variant)
    prompt = f"{draw.choice(QUESTIONS)} ({variant})"
    request = {"model": "any", "seed": variant, "max_tokens": draw.randint(1, 24), "n": draw.choice((1, 1, 2, 4))}
    request |= draw.choice(({}, {"stop": ["\n", " the"]}, {"frequency_penalty": 0.5}, {"temperature": 0}))
    if draw.random() < 0.3:
        return request | {"prompt": prompt} | draw.choice(({}, {"logprobs": 3, "echo": True}))
    scores = draw.choice(({}, {"logprobs": True, "top_logprobs": 3}))
    return request | {"messages": [{"role": "user", "content": prompt}]} | scores


async def ask(client: openai.AsyncOpenAI, request: dict[str, Any], stream: bool, hang_up: bool) -> dict[int, str]:
    """The text of each choice that finished."""
    create: Any = client.chat.completions.create if "messages" in request else client.completions.create
    response = await create(**request, stream=stream)
    if not stream:
        return {each.index: each.text if "prompt" in request else each.message.content for each in response.choices}
    texts, finished = dict.fromkeys(range(request["n"]), ""), set()
    async with response:
        async for chunk in response:
            (choice,) = chunk.choices
            texts[choice.index] += choice.text if "prompt" in request else choice.delta.content or ""
            if choice.finish_reason:
                finished.add(choice.index)
            if hang_up and texts[choice.index]:
                break
    return {index: texts[index] for index in finished}


async def keep_asking(client: openai.AsyncOpenAI, number: int, deadline: float, tally: Tally) -> None:
    draw = random.Random(f"client {number}")
    while time.monotonic() < deadline:
        request, hang_up = request_for(variant := draw.randrange(VARIANTS)), draw.random() < SHARE_HANGING_UP
        try:
            texts = await ask(client, request, hang_up or draw.random() < 0.5, hang_up)
        except openai.RateLimitError as error:
            tally.outcomes["429"] += 1
            await asyncio.sleep(float(error.response.headers["retry-after"]))
        except openai.OpenAIError as error:
            tally.outcomes["errors"] += 1
            print(repr(error), file=sys.stderr)
        else:
            tally.outcomes["hung up" if hang_up else "answered"] += 1
            if not hang_up:
                tally.outcomes["repeats"] += variant in tally.answers
                first = tally.answers.setdefault(variant, texts)
                tally.outcomes["wrong"] += texts != first or len(texts) != request["n"]


async def soak(client: openai.AsyncOpenAI, server: psutil.Process, clients: int, seconds: float) -> list[Target]:
    tally, deadline = Tally(), time.monotonic() + seconds
    processes = {"server": server, "worker": max(server.children(), key=lambda child: child.memory_info().rss)}
    samples: dict[str, list[float]] = {name: [] for name in processes}
    asking = asyncio.gather(*(keep_asking(client, number, deadline, tally) for number in range(clients)))
    while time.monotonic() < deadline:
        for name, process in processes.items():
            samples[name].append(process.memory_info().rss / 1e6)
        await asyncio.sleep(seconds / 300)
    await asking
    print(dict(tally.outcomes))
    rows = {
        f"{name} MB": {
            f"fifth {part + 1}": statistics.median(sizes[part * len(sizes) // 5 : (part + 1) * len(sizes) // 5])
            for part in range(5)
        }
        for name, sizes in samples.items()
    }
    print_table(rows)
    return [
        Target("errors other than 429", tally.outcomes["errors"], most=0),
        Target("answers that were repeated", tally.outcomes["repeats"], least=1),
        Target("answers that were incomplete or changed", tally.outcomes["wrong"], most=0),
        # The first fifth is when the slots' caches fill.
        *(
            Target(f"{name}, last fifth over second", row["fifth 5"] / row["fifth 2"], most=1.03)
            for name, row in rows.items()
        ),
    ]


async def tokens_per_second(client: openai.AsyncOpenAI, clients: int) -> float:
    started = time.monotonic()
    prompts = (f"{number}. Once upon a time" for number in range(clients))
    responses = await asyncio.gather(
        *(client.completions.create(model="any", prompt=prompt, max_tokens=96, temperature=0) for prompt in prompts)
    )
    return sum(each.usage.completion_tokens for each in responses if each.usage) / (time.monotonic() - started)


async def measure(url: str, server: psutil.Process, clients: int, seconds: float) -> list[Target]:
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE_SECONDS) as client:
        _, alone, together = [await tokens_per_second(client, count) for count in (1, 1, MAX_RUNNING)]
        print(f"Tokens/s: {alone:.0f} for one client, {together:.0f} for {MAX_RUNNING} together")
        gain = Target("gain from sharing batches", together / alone, least=1.5)
        return [gain, *(await soak(client, server, clients, seconds) if seconds else ())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300, help="0 measures only the gain from batches")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # The client's word on /v1/completions.
    with serving(options.model) as (url, server):
        targets = asyncio.run(measure(url, server, options.clients, options.seconds))
    judge_targets(targets)


if __name__ == "__main__":
    main()
