"""Speculative decoding against plain decoding: editing a text, and free chat. The replies must be the same."""

import argparse
from itertools import islice
from time import perf_counter

from measure import Rows, Target, judge_targets, print_table

from quantui.engine.model import Model, load

TURN = 8  # Tokens.
# Model-written, with a slip of spelling or grammar in every sentence or so.
TEXT = """\
The town libary will close for repairs on the first of March and is expected to open again in the autum. The roof \
has leaked for several winters, and last year water reached the shelves where the local newspapers are kept. Builders \
will replace the slates, mend the gutters and put in a new heating sytem, which should cut the bills by about a third.

While the work goes on, a smaller collection will be housed in the old post office on Mill Street. It will be open \
from Tuesday to Saturday, between ten in the morning and four in the afternoon. Readers can still order any book from \
the county catalogue, and it will usualy arrive within three days. The childrens' story hour moves to the village \
hall, where their is more room for prams.

Nobody will be fined for books that fall due during the first two weeks of the move. After that, the usual rules \
apply. People who cannot travel may ask for a volunteer to bring books to there door once a fortnight.

The council has payed for most of the work, but the friends of the library still hope to raise money for new chairs \
and a second computer. They will hold a sale of second-hand books on the last Saturday of Febuary, and would be \
grateful for any donations in good condition. Boxes can be left at the front desk until the day before the sale. \
Anyone who would like to help with packing should speak to the librarian, who will be glad of every pair of hands."""
EDIT = f"Correct the spelling and grammar of this text. Reply with the whole corrected text.\n\n{TEXT}"
CHATS = (
    "Explain why the sky is blue.",
    "Tell a story about a lighthouse keeper.",
    "What should I cook tonight? I have eggs, rice and a leek.",
    "Is it better to rent or to buy a home?",
)


def compare(models: tuple[Model, Model], prompts: list[str], tokens: int) -> dict[str, float]:
    """The two take turns, so that both meet the same machine. Sampling is as in chat, and prompts are not timed."""
    seconds, decoded, drafted, accepted = [0.0, 0.0], 0, 0, 0
    for seed, prompt in enumerate(prompts):
        streams = [model.stream(prompt, max_tokens=tokens, seed=seed) for model in models]
        replies = [next(stream) for stream in streams]
        while not replies[0].finish_reason:
            for side, stream in enumerate(streams):
                started = perf_counter()
                *_, replies[side] = replies[side], *islice(stream, TURN)
                seconds[side] += perf_counter() - started
        if replies[0].tokens != replies[1].tokens:
            raise SystemExit(f"Speculation changed the reply to {prompt!r:.60}.")
        decoded += len(replies[1].tokens) - 1
        drafted += replies[1].drafted_tokens
        accepted += replies[1].accepted_tokens
    return {
        "tokens": decoded,
        "plain tokens/s": decoded / seconds[0],
        "speculative tokens/s": decoded / seconds[1],
        "ratio": seconds[0] / seconds[1],
        "guesses": drafted,
        "right": accepted,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="the targets are for SmolLM2-1.7B-Instruct at 4 bits")
    parser.add_argument("--draft", metavar="MODEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=("edit", "chat"))
    parser.add_argument("--edits", type=int, default=2, help="each with a seed of its own")
    parser.add_argument("--chat-tokens", type=int, default=128)
    options = parser.parse_args()

    running = {"threads": options.threads}
    models = load(options.model, speculation=False, **running), load(options.model, draft=options.draft, **running)
    for model in models:
        model.chat("Hello", max_tokens=4)  # Brings the weights into memory.
    rows: Rows = {}
    if options.only != "chat":
        rows["edit"] = compare(models, [EDIT] * options.edits, 400)
    if options.only != "edit":
        rows["chat"] = compare(models, [*CHATS], options.chat_tokens)
    print_table(rows)
    least = {"edit": 2, "chat": 0.97}
    judge_targets(Target(f"{name}, over plain decoding", row["ratio"], least[name]) for name, row in rows.items())


if __name__ == "__main__":
    main()
