"""Conversations and batches in which two models answer each prompt."""

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.engine.pool import ModelPool
from quantui.engine.reply import DEFAULT_MAX_TOKENS, Sampling
from quantui.jobs.caller import Caller
from quantui.jobs.chat_pairing import pair_up
from quantui.jobs.chat_runner import ChatRunner, chat_client
from quantui.jobs.conversation import Answer, ChatModel, ChatRun, Messages, Turn
from quantui.jobs.sharing import CpuSharing, Stopped

MAX_PROMPT_CHARACTERS = 1_000_000
PUBLIC_RUNS, PUBLIC_OWN_RUNS = 16, 3
"""Messages and batches that a public app holds unanswered: in all, and of one visitor."""


@dataclass(frozen=True)
class ChatOptions:
    sides: Sequence[ChatModel]
    """A side with no model sits out."""
    system: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    caller: Caller = field(default_factory=Caller)


class ChatService:
    """Starts the chats. Only one of their models computes at any moment, so that none slows another's figures."""

    def __init__(self, pool: ModelPool) -> None:
        self.cpu = CpuSharing(pool)
        self._runs: list[tuple[str, ChatRun]] = []
        self._admitting = threading.Lock()

    def prepare(self, options: ChatOptions) -> ChatRun:
        """Start loading the models while the user types."""
        return self._start(ChatRunner.prepare, [Turn([], options.sampling, _blank_answers(options))], options.caller)

    def ask(self, earlier: Sequence[Turn], prompt: str, options: ChatOptions) -> ChatRun:
        if not prompt.strip():
            raise QuantUIError("The message is empty. Type something to send.")
        turn = _turn(_blank_answers(options), earlier, [{"role": "user", "content": prompt}], options)
        return self._answer([turn], options.caller)

    def ask_each(
        self, prompts: Sequence[Messages], options: ChatOptions, stop: threading.Event | None = None
    ) -> ChatRun:
        """Each prompt is a conversation of its own."""
        blanks = _blank_answers(options)
        return self._answer([_turn(blanks, [], prompt, options) for prompt in prompts], options.caller, stop)

    def compare(self, turns: Sequence[Turn], caller: Caller) -> ChatRun:
        """Find the disagreement in each of these turns that still lacks it."""
        return self._start(ChatRunner.compare, [turn for turn in turns if turn.uncompared], caller)

    def unload(self, owner: str, model: str | None = None) -> None:
        """Free the memory of one of an owner's models, or of all."""
        self.cpu.pool.unload(chat_client(owner), lambda options: model in (None, options.model, options.draft))

    def _answer(self, turns: list[Turn], caller: Caller, stop: threading.Event | None = None) -> ChatRun:
        with self._admitting:
            self._runs = [(owner, run) for owner, run in self._runs if not run.finished.is_set()]
            if caller.limits and sum(owner == caller.owner for owner, _ in self._runs) >= PUBLIC_OWN_RUNS:
                raise QuantUIError(f"You have {PUBLIC_OWN_RUNS} chats under way here. Wait for one, or stop it.")
            if caller.limits and len(self._runs) >= PUBLIC_RUNS:
                raise QuantUIError(f"{PUBLIC_RUNS} chats are waiting for the CPU. Send it again in a minute.")
            run = self._start(ChatRunner.answer, turns, caller, stop)
            self._runs.append((caller.owner, run))
        return run

    def _start(
        self, work: Callable[[ChatRunner], None], turns: list[Turn], caller: Caller, stop: threading.Event | None = None
    ) -> ChatRun:
        def in_background() -> None:
            try:
                with suppress(Stopped):
                    work(ChatRunner(run, caller, self.cpu))
            finally:
                for turn in turns:
                    for answer in turn.answers.values():
                        answer.done = True
                run.finished.set()

        run = ChatRun(turns, stop or threading.Event())
        threading.Thread(target=in_background, daemon=True).start()
        return run


def _blank_answers(options: ChatOptions) -> dict[int, Answer]:
    """Each side's answer, before it has messages."""
    chosen = {
        side: replace(each, model=name) for side, each in enumerate(options.sides) if (name := unquote(each.model))
    }
    if not chosen:
        raise QuantUIError("No model is chosen. Pick a result, or type a model's name.")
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
    return pair_up(chosen, options.caller)


def _turn(blanks: dict[int, Answer], earlier: Sequence[Turn], prompt: Messages, options: ChatOptions) -> Turn:
    if len(options.system) + sum(len(message.get("content") or "") for message in prompt) > MAX_PROMPT_CHARACTERS:
        raise QuantUIError(f"The message is too long. Keep it under {MAX_PROMPT_CHARACTERS:,} characters.")
    instructed = options.system.strip() and prompt[0]["role"] != "system"
    system = [{"role": "system", "content": options.system}] if instructed else []
    # With one seed, sampling alone never makes the sides differ.
    sampling = options.sampling.filled({"seed": secrets.randbelow(10**9)})
    if limits := options.caller.limits:  # A model's own length might pass the limit.
        sampling = sampling.filled({"max_tokens": min(DEFAULT_MAX_TOKENS, limits.reply_tokens)})
    turn = Turn(system + prompt, sampling, {side: replace(blank) for side, blank in blanks.items()})
    turn.address(earlier)
    return turn
