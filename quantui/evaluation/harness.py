"""lm-eval's tasks, on QuantUI's engine. lm-eval is an extra, so only a run that names such a task imports this."""

import difflib
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantui.backends.decoder import Decoder, Step, forward_rows
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.engine.logprobs import score_token
from quantui.engine.model import Model
from quantui.engine.prefixes import shared_length
from quantui.engine.processor import Processor
from quantui.engine.reply import CHAT_DEFAULTS, Sampling
from quantui.engine.request import Request
from quantui.evaluation.answers import GREEDY
from quantui.evaluation.compared import Metric

_YAML = (".yaml", ".yml")


class StandardTasks:
    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        """Each is a task, a group, a tag or one task's YAML file. Their data is downloaded now."""
        own_files = all(name.endswith(_YAML) for name in names)
        # Listing lm-eval's own thousands of files takes seconds.
        self._manager, self._limit = TaskManager(include_defaults=not own_files), limit
        self._tops: dict[str, tuple[Any, list[str]]] = {}
        """Each task or group to report, and the tasks whose documents it has."""
        for name in names:
            loaded = self._load(name)
            for each, task in loaded["tasks"].items():
                if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                    raise QuantUIError(
                        f"lm-eval's {each} runs code that the model writes, or needs more than text. "
                        "Run it with lm-eval itself, against `quantui serve`."
                    )
            if group := next(iter(loaded["groups"].values()), None):
                self._tops[group.name] = group, list(loaded["tasks"])
            else:
                self._tops |= {each: (task, [each]) for each, task in loaded["tasks"].items()}

    def run(self, processor: Processor, decoder: Decoder, batch: int, on_step: OnStep) -> tuple[Metric, ...]:
        with redirect_stdout(sys.stderr):
            found = simple_evaluate(
                EngineModel(processor, decoder, batch, on_step),
                tasks=[top for top, _ in self._tops.values()],
                task_manager=self._manager,
                limit=self._limit,
                bootstrap_iters=0,
            )
        metrics = list[Metric]()
        for name, (_, tasks) in self._tops.items():  # A group may have no figure of its own.
            metrics += list(_metrics(found, name, tasks)) or [
                each for task in tasks for each in _metrics(found, task, [task])
            ]
        return tuple(metrics)

    def _load(self, name: str) -> Any:
        if name.endswith(_YAML):
            if not os.path.isfile(name := os.path.expanduser(name)):  # noqa: PTH111, PTH113 - they never raise.
                raise QuantUIError(f"There is no task file at {name}. Check the path.")
        elif name not in self._manager.all_tasks:
            close = " or ".join(difflib.get_close_matches(name, self._manager.all_tasks))
            advice = f"Try {close}." if close else "`lm-eval ls tasks` lists them."
            raise QuantUIError(f"lm-eval has no task {name!r:.200}. {advice}")
        try:
            with redirect_stdout(sys.stderr):
                return self._manager.load(name)
        except Exception as error:  # A task is a program, and its data may be out of reach.
            raise QuantUIError(
                f"lm-eval cannot load {name} ({type(error).__name__}: {error!s:.400}). "
                "Check the task's file, and that its data set can be reached."
            ) from error


def _metrics(found: Any, name: str, tasks: list[str]) -> Iterator[Metric]:
    samples = [sample for task in tasks for sample in found["samples"].get(task, ())]
    for key, value in found["results"].get(name, {}).items():
        metric, _, filter = key.partition(",")
        if filter and not metric.endswith("_stderr") and isinstance(value, int | float) and math.isfinite(value):
            marks = [sample.get(metric) for sample in samples if sample["filter"] == filter]
            is_share = marks and all(mark in (0, 1) for mark in marks) and math.isclose(sum(marks) / len(marks), value)
            label = metric if filter == "none" else f"{metric}, {filter}"
            yield Metric(name, label, float(value), tuple(map(bool, marks)) if is_share else ())


class EngineModel(TemplateLM):
    """As lm-eval's transformers backend with its defaults: no chat template, and a long prompt loses its start."""

    def __init__(self, processor: Processor, decoder: Decoder, batch: int, on_step: OnStep) -> None:
        super().__init__()
        self.tokenizer, self._processor, self._decoder = processor.tokenizer, processor, decoder
        self._batch, self._on_step = batch, on_step

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(str(self.tokenizer.decode(self.prefix_token_id)))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        found, cached = {}, list[int]()
        # In this order, a question's choices and the questions after one set of examples share a cache.
        for index in sorted(range(len(requests)), key=lambda index: requests[index][1:]):
            _key, context, continuation = requests[index]
            tokens = [*context, *continuation][-self._processor.context - 1 :]
            found[index] = self._likelihood(tokens, len(continuation), cached)
            cached = [] if self._processor.spans_rope_change(len(tokens) - 1) else tokens[:-1]
            self._on_step(len(found), len(requests))
        return [found[index] for index in range(len(requests))]

    def _likelihood(self, tokens: list[int], scored: int, cached: list[int]) -> tuple[float, bool]:
        """Of the last `scored` tokens, and whether each is the likeliest in its place."""
        end, total, greedy = len(tokens) - 1, 0.0, True
        if (first := end - scored) < 0:
            raise QuantUIError(f"An answer of lm-eval's is over the context of {end:,} tokens. Choose another task.")
        whole = self._processor.spans_rope_change(end)
        start = 0 if whole else self._decoder.reusable(0, min(shared_length(cached, tokens), first))
        for position in range(start, end, size := end if whole else PROMPT_CHUNK):
            stop, needed = min(position + size, end), max(first, position)
            rows = forward_rows(self._decoder, [Step(0, position, tokens[position:stop], max(0, stop - needed))])
            for row, token in zip(rows, tokens[needed + 1 : stop + 1], strict=True):
                score = score_token(self._processor, row, token, "", top=1)
                total, greedy = total + score.logprob, greedy and score.top[0].token == token
        return total, greedy

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows(text: str) -> list[Any]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._processor.context, 1)
            return [(None, *make_disjoint_window(window)) for window in rolling]

        texts = [windows(request.args[0]) for request in requests]
        found = iter(self._loglikelihood_tokens([window for text in texts for window in text]))
        return [sum(next(found)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        asked, texts = [self._request(*request.args) for request in requests], {}
        for index, reply in Model(self._processor, self._decoder).replies(asked, self._batch):
            texts[index] = reply.text
            self._on_step(len(texts), len(asked))
        return [texts[index] for index in range(len(asked))]

    def _request(self, prompt: str, given: dict[str, Any]) -> Request:
        settings = normalize_gen_kwargs(given)
        drawn = {
            key: settings[key] for key in ("temperature", "top_p", "top_k") if key in settings and settings["do_sample"]
        }
        longest = min(settings["max_gen_toks"], self._processor.context // 2)
        sampling = Sampling(max_tokens=longest, stop=tuple(filter(None, settings["until"])), **GREEDY | drawn)
        tokens = self.tok_encode(prompt)[longest - self._processor.context :] or [self.prefix_token_id]
        return Request(texts=(tokens,), sampling=sampling, defaults=CHAT_DEFAULTS)
