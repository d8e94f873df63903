"""Finished turns, made without a model."""

from quantui.engine.reply import CHAT_DEFAULTS, Reply, Sampling
from quantui.engine.worker import WorkerMemory
from quantui.jobs.conversation import Answer, ChatModel, Turn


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
