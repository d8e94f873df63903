"""Conversations and batches in which two models answer each prompt."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.core.pictures import Picture
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.pool import ModelPool
from quantui.engine.reply import DEFAULT_MAX_TOKENS, Sampling
from quantui.jobs.caller import Caller
from quantui.jobs.chat_pairing import pair_up
from quantui.jobs.chat_runner import ChatRunner, chat_client
from quantui.jobs.chat_steering import Steering
from quantui.jobs.conversation import Answer, ChatModel, ChatRun, Messages, Turn
from quantui.jobs.sharing import CpuSharing, Stopped

MAX_PROMPT_CHARACTERS = 1_000_000
REPLY_TOKENS = 4096
"""In a conversation, unless the user or the model gives a length. Reasoning alone often takes over a thousand."""
PUBLIC_RUNS, PUBLIC_OWN_RUNS = 16, 3
"""Messages and batches that a public app holds unanswered: in all, and of one visitor."""


@dataclass(frozen=True)
class ChatOptions:
    sides: Sequence[ChatModel]
    """A side with no model sits out."""
    system: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    caller: Caller = field(default_factory=Caller)
    steering: Steering = field(default_factory=Steering)
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    """All that the conversation has, by digest."""


class ChatService:
    """Starts the chats. Only one of their models computes at any moment, so that none slows another's figures."""

    def __init__(self, pool: ModelPool) -> None:
        self.cpu = CpuSharing(pool)
        self._runs: list[tuple[str, ChatRun]] = []
        self._admitting = threading.Lock()

    def prepare(self, options: ChatOptions) -> ChatRun:
        """Start loading the models while the user types."""
        run = ChatRun([Turn([], options.sampling, _blank_answers(options))])
        return self._start(ChatRunner.prepare, run, options.caller)

    def ask(self, earlier: Sequence[Turn], prompt: str, options: ChatOptions, pictures: Sequence[str] = ()) -> ChatRun:
        """`pictures` are the digests of those that go with the prompt."""
        if not (prompt.strip() or pictures):
            raise QuantUIError("The message is empty. Type something to send.")
        turn = _turn(_blank_answers(options), [{"role": "user", "content": prompt}], options)
        turn.pictures = list(pictures)
        turn.address(earlier)
        return self._answer(ChatRun([turn], pictures=options.pictures, reply_tokens=REPLY_TOKENS), options.caller)

    def go_on(self, earlier: Sequence[Turn], results: dict[int, list[str]], options: ChatOptions) -> ChatRun:
        """The sides that called tools in the last turn are given these results. Any other sits out."""
        blanks = _blank_answers(options)
        if not (callers := {side: blank for side, blank in blanks.items() if side in results}):
            raise QuantUIError("The side that made these calls has no model now. Choose one for it.")
        _require_short(max(sum(map(len, each)) for each in results.values()))
        resting = [blank for side, blank in blanks.items() if side not in callers]
        turn = _turn(callers, [], options)
        if any(blank.original for blank in resting):  # Its result goes on sampling as the original would.
            turn.sampling = turn.sampling.filled(asdict(earlier[-1].used[0]))
        turn.results = results
        turn.address(earlier)
        spared = [blank.model.options for blank in resting]
        run = ChatRun([turn], pictures=options.pictures, reply_tokens=REPLY_TOKENS, resting=spared)
        return self._answer(run, options.caller)

    def ask_each(
        self, prompts: Sequence[Messages], options: ChatOptions, stop: threading.Event | None = None
    ) -> ChatRun:
        """Each prompt is a conversation of its own."""
        blanks = _blank_answers(options)
        turns = [_turn(blanks, prompt, options) for prompt in prompts]
        for turn in turns:
            turn.address([])
        return self._answer(ChatRun(turns, stop or threading.Event()), options.caller)

    def compare(self, turns: Sequence[Turn], caller: Caller, pictures: Mapping[str, Picture] | None = None) -> ChatRun:
        """Find the disagreement in each of these turns that still lacks it."""
        run = ChatRun([turn for turn in turns if turn.uncompared], pictures=pictures or {})
        return self._start(ChatRunner.compare, run, caller)

    def unload(self, owner: str, model: str | None = None) -> None:
        """Free the memory of one of an owner's models, or of all."""
        self.cpu.pool.unload(chat_client(owner), lambda options: model in (None, options.model, options.draft))

    def _answer(self, run: ChatRun, caller: Caller) -> ChatRun:
        with self._admitting:
            self._runs = [(owner, each) for owner, each in self._runs if not each.finished.is_set()]
            if caller.limits and sum(owner == caller.owner for owner, _ in self._runs) >= PUBLIC_OWN_RUNS:
                raise QuantUIError(f"You have {PUBLIC_OWN_RUNS} chats under way here. Wait for one, or stop it.")
            if caller.limits and len(self._runs) >= PUBLIC_RUNS:
                raise QuantUIError(f"{PUBLIC_RUNS} chats are waiting for the CPU. Send it again in a minute.")
            self._runs.append((caller.owner, self._start(ChatRunner.answer, run, caller)))
        return run

    def _start(self, work: Callable[[ChatRunner], None], run: ChatRun, caller: Caller) -> ChatRun:
        def in_background() -> None:
            try:
                with suppress(Stopped):
                    work(ChatRunner(run, caller, self.cpu))
            finally:
                for turn in run.turns:
                    for answer in turn.answers.values():
                        answer.done = True
                run.finished.set()

        threading.Thread(target=in_background, daemon=True).start()
        return run


def _blank_answers(options: ChatOptions) -> dict[int, Answer]:
    """Each side's answer, before it has messages."""
    chosen = {
        side: replace(each, model=name) for side, each in enumerate(options.sides) if (name := unquote(each.model))
    }
    if not chosen:
        raise QuantUIError("No model is chosen. Pick a result, or type a model's name.")
    options.steering.request_fields  # noqa: B018 - it refuses bad tools or a bad constraint before a model loads.
    if limits := options.caller.limits:
        if (options.sampling.max_tokens or 0) > limits.reply_tokens:
            raise QuantUIError(
                f"This public app writes replies of up to {limits.reply_tokens:,} tokens. "
                "Lower Longest reply in Chat settings."
            )
        if any(model.context > limits.context or model.trust_remote_code for model in options.sides):
            raise QuantUIError(
                f"This public app holds conversations of up to {limits.context:,} tokens, and runs no model's own "
                "code. Lower Longest conversation in Chat settings."
            )
        if any(model.draft is not None for model in options.sides):
            raise QuantUIError("This public app runs no draft model. Clear Draft model in Chat settings.")
        if any(model.chat_template is not None for model in options.sides):
            raise QuantUIError("This public app runs no template of yours. Clear Chat template under Tools and format.")
        chosen = {
            side: replace(model, context=limits.context) if model.context == AUTO_CONTEXT else model
            for side, model in chosen.items()
        }
    return pair_up(chosen, options.caller)


def _require_short(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise QuantUIError(f"The message is too long. Keep it under {MAX_PROMPT_CHARACTERS:,} characters.")


def _turn(blanks: dict[int, Answer], prompt: Messages, options: ChatOptions) -> Turn:
    _require_short(len(options.system) + sum(len(message.get("content") or "") for message in prompt))
    instructed = options.system.strip() and not (prompt and prompt[0]["role"] == "system")
    system = [{"role": "system", "content": options.system}] if instructed else []
    # With one seed, sampling alone never makes the sides differ.
    sampling = options.sampling.filled({"seed": secrets.randbelow(10**9)})
    if limits := options.caller.limits:  # A model's own length might pass the limit.
        sampling = sampling.filled({"max_tokens": min(DEFAULT_MAX_TOKENS, limits.reply_tokens)})
    answers = {side: replace(blank) for side, blank in blanks.items()}
    return Turn(system + prompt, sampling, answers, steering=options.steering)
