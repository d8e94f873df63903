"""Replies held to 20 JSON schemas: whether those that finish are valid, and their speed over plain decoding's."""

import argparse
import json
from itertools import count, cycle, islice
from time import perf_counter

from jsonschema import Draft202012Validator
from measure import Target, judge_targets, print_table
from schemas import SCHEMAS

from quantui.engine.model import Model, load
from quantui.engine.reply import Reply

MAX_TOKENS = 300
BATCH = 8
SAMPLING = {"temperature": 0.7, "top_p": 0.95}


def prompt(name: str) -> str:
    return f"Make up {name}, as JSON with this schema: {json.dumps(SCHEMAS[name], ensure_ascii=False)}"


def is_valid(reply: Reply, name: str) -> bool:
    try:
        return Draft202012Validator(SCHEMAS[name], format_checker=Draft202012Validator.FORMAT_CHECKER).is_valid(
            json.loads(reply.text)
        )
    except ValueError:
        return False


def decode(model: Model, name: str, **settings) -> tuple[Reply, int, float]:
    """The reply, and the tokens and seconds after its first."""
    stream = model.stream(prompt(name), **SAMPLING, **settings)
    replies, started = [next(stream)], perf_counter()
    replies += stream
    return replies[-1], len(replies) - 1, perf_counter() - started


def singly(model: Model, wanted: int) -> dict[str, float]:
    """After each reply, the same prompt is decoded plainly for as many tokens, so that both meet the same machine."""
    finished = valid = 0
    tokens, seconds = [0, 0], [0.0, 0.0]
    for seed, name in zip(count(), cycle(SCHEMAS)):
        held = decode(model, name, json_schema=SCHEMAS[name], seed=seed, max_tokens=MAX_TOKENS)
        plain = decode(model, name, seed=seed, max_tokens=held[1] + 1)
        for side, (_, drawn, taken) in enumerate((held, plain)):
            tokens[side], seconds[side] = tokens[side] + drawn, seconds[side] + taken
        if held[0].finish_reason == "stop":
            finished, valid = finished + 1, valid + is_valid(held[0], name)
        if finished == wanted:
            break
    rates = [drawn / taken for drawn, taken in zip(tokens, seconds, strict=True)]
    return {"asked": seed + 1, "finished": finished, "valid": valid, "tokens/s": rates[0], "plain": rates[1]}


def in_batches(model: Model, names: list[str]) -> dict[str, float]:
    """The speeds are of replies cut to the length of the shortest, so that the batch stays full."""
    finished = valid = 0
    rates = [[], []]
    for seed, name in enumerate(names):
        prompts = [f"{prompt(name)} Example {number}." for number in range(BATCH)]
        held = model.chat_many(prompts, json_schema=SCHEMAS[name], seed=seed, max_tokens=MAX_TOKENS, **SAMPLING)
        done = [reply for reply in held if reply.finish_reason == "stop"]
        finished, valid = finished + len(done), valid + sum(is_valid(reply, name) for reply in done)
        shortest = max(2, min(len(reply.tokens) for reply in held))
        for side, settings in enumerate(({"json_schema": SCHEMAS[name]}, {})):
            replies = model.chat_many(prompts, seed=seed, max_tokens=shortest, **SAMPLING, **settings)
            rates[side] += [(len(each.tokens) - 1, (len(each.tokens) - 1) / each.tokens_per_second) for each in replies]
    held_rate, plain_rate = (BATCH * sum(n for n, _ in own) / sum(taken for _, taken in own) for own in rates)
    return {
        "asked": BATCH * len(names),
        "finished": finished,
        "valid": valid,
        "tokens/s": held_rate,
        "plain": plain_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a quantized chat model")
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model = load(options.model, threads=options.threads, speculation=False)
    rows = {"singly": singly(model, options.replies)}
    rows[f"in batches of {BATCH}"] = in_batches(model, list(islice(SCHEMAS, options.replies // 20)))
    rows["with speculation"] = singly(load(options.model, threads=options.threads), options.replies // 5)
    print_table(rows)
    judge_targets(
        target
        for name, row in rows.items()
        for target in (
            Target(f"{name}: share valid", row["valid"] / row["finished"], least=1),
            Target(f"{name}: speed over plain decoding", row["tokens/s"] / row["plain"], least=0.9),
        )
    )


if __name__ == "__main__":
    main()
