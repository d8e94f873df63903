"""Conversations in which several models answer each prompt."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from quantui.errors import QuantUIError
from quantui.jobs.chat_worker import ChatModel, ChatWorker, Loading, Messages
from quantui.jobs.results import find_result
from quantui.jobs.store import list_jobs
from quantui.paths import unquote
from quantui.runtime.reply import Reply, Sampling

MAX_PROMPT_CHARACTERS = 1_000_000


@dataclass
class Answer:
    """One side's answer, filled in by the turn's thread while the page reads it."""

    model: ChatModel
    loading: Loading | None = None
    started: bool = False
    reply: Reply | None = None
    error: str = ""
    done: bool = False

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""


@dataclass
class Turn:
    prompt: str
    answers: dict[int, Answer]
    """By side."""
    stop: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)


class ChatRoom:
    """Holds the loaded models. Only one of them computes at a time, so that none slows another's figures."""

    def __init__(self) -> None:
        self._workers: dict[ChatModel, ChatWorker] = {}
        self._cpu = threading.Lock()

    def ask(
        self, earlier: Sequence[Turn], prompt: str, sides: Sequence[ChatModel], system: str, sampling: Sampling
    ) -> Turn:
        """Start a turn in the background. A side with no model sits it out."""
        if not prompt.strip():
            raise QuantUIError("The message is empty. Type something to send.")
        if len(prompt) + len(system) > MAX_PROMPT_CHARACTERS:
            raise QuantUIError(f"The message is too long. Keep it under {MAX_PROMPT_CHARACTERS:,} characters.")
        named = [replace(side, model=unquote(side.model)) for side in sides]
        turn = Turn(prompt, {index: Answer(side) for index, side in enumerate(named) if side.model})
        if not turn.answers:
            raise QuantUIError("No model is chosen. Pick a result, or type a Hub name or a folder.")
        histories = {side: _history(earlier, side, system, prompt) for side in turn.answers}
        threading.Thread(target=self._play, args=(turn, histories, sampling), daemon=True).start()
        return turn

    def unload(self, model: str | None = None) -> None:
        """Free one model's memory, or every model's, once the turn that is using it ends."""
        if any(model in (None, choice.model) for choice in list(self._workers)):
            with self._cpu:
                self._keep_only({choice for choice in self._workers if model not in (None, choice.model)})

    def _play(self, turn: Turn, histories: dict[int, Messages], sampling: Sampling) -> None:
        try:
            while not self._cpu.acquire(timeout=0.1):
                if turn.stop.is_set():
                    return
            try:
                self._keep_only({answer.model for answer in turn.answers.values()})
                for side, answer in turn.answers.items():
                    if not turn.stop.is_set():
                        self._answer(answer, histories[side], sampling, turn.stop)
            finally:
                self._cpu.release()
        finally:
            for answer in turn.answers.values():
                answer.done = True
            turn.finished.set()

    def _answer(self, answer: Answer, messages: Messages, sampling: Sampling, stop: threading.Event) -> None:
        try:
            worker = self._workers.get(answer.model)
            if worker is None or not worker.alive:
                answer.loading = Loading()
                worker = self._workers[answer.model] = ChatWorker(_located(answer.model))
            for loading in worker.load(stop):
                answer.loading = loading
            answer.started = True
            if not stop.is_set():
                for reply in worker.stream(messages, sampling, stop):
                    answer.reply = reply
        except QuantUIError as error:
            answer.error = str(error)
        except OSError as error:
            answer.error = f"The model's process could not start ({error.strerror}). Close other programs."
        answer.done = True

    def _keep_only(self, wanted: set[ChatModel]) -> None:
        for choice in self._workers.keys() - wanted:
            self._workers.pop(choice).unload()


def _located(choice: ChatModel) -> ChatModel:
    """A result is chosen by its name; anything else is a Hub name or a folder."""
    if result := find_result(choice.model):
        return replace(choice, model=str(result.folder))
    if any(job.name == choice.model for job in list_jobs()):
        raise QuantUIError(f"The result {choice.model} has been deleted, or is not finished. Choose another model.")
    return choice


def _history(earlier: Sequence[Turn], side: int, system: str, prompt: str) -> Messages:
    """Turns that this side did not answer are left out, since chat templates need the roles to alternate."""
    messages = [{"role": "system", "content": system}] if system.strip() else []
    for turn in earlier:
        if side in turn.answers and (text := turn.answers[side].text):
            messages += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": text}]
    return [*messages, {"role": "user", "content": prompt}]
