"""What /metrics tells Prometheus. No label takes a value that a client made up."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from quantui.core.errors import QuantUIError
from quantui.engine.request import Accepted, CompletionOutput, Request

_FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, labels: tuple[str, ...] = ("model",)) -> Counter:
            return Counter(f"quantui_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"quantui_{name}_seconds", meaning, ["model"], registry=registry, buckets=buckets)

        self.requests = counter("requests", "HTTP requests, by the status they began with.", ("route", "status"))
        self.replies = counter("replies", "Choices that have ended.", ("model", "finish_reason"))
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were accepted.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that the KV cache already held.")
        self.generation_tokens = counter("generation_tokens", "Tokens drawn, without end tokens.")
        self.drafted_tokens = counter("drafted_tokens", "Guesses that speculation checked.")
        self.accepted_tokens = counter("accepted_tokens", "Guesses that were right.")
        self.running = Gauge("quantui_replies_running", "Choices that are being written.", registry=registry)
        self.waiting = Gauge("quantui_replies_waiting", "Choices that have no first token yet.", registry=registry)
        self.first_token = seconds("time_to_first_token", "From a request's arrival.", _FIRST_TOKEN_SECONDS)
        self.per_token = seconds("time_per_output_token", "A choice's mean, after its first token.", _TOKEN_SECONDS)


class Tally:
    """One request's share of the metrics. `arrived` is a reading of `time.monotonic`."""

    def __init__(self, metrics: Metrics, model: str, request: Request, arrived: float) -> None:
        self._metrics, self._model, self._arrived = metrics, model, arrived
        self._n, self._waiting = request.n, request.sequences
        self._running: dict[int, float] = {}
        """When each got its first token."""
        self._accepted = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        metrics, reason = self._metrics, "abort"
        metrics.waiting.inc(self._waiting)
        try:
            yield
        except QuantUIError:
            reason = "error"
            raise
        finally:
            metrics.waiting.dec(self._waiting)
            metrics.running.dec(len(self._running))
            if self._accepted and (left := self._waiting + len(self._running)):
                metrics.replies.labels(self._model, reason).inc(left)

    def accept(self, accepted: Accepted) -> None:
        self._accepted = True
        self._metrics.prompt_tokens.labels(self._model).inc(accepted.prompt_tokens)

    def note(self, output: CompletionOutput) -> None:
        metrics, model, now = self._metrics, self._model, time.monotonic()
        if output.sequence not in self._running:
            self._waiting -= 1
            self._running[output.sequence] = now
            metrics.waiting.dec()
            metrics.running.inc()
            metrics.first_token.labels(model).observe(now - self._arrived)
            metrics.cached_tokens.labels(model).inc(output.cached_tokens if output.sequence % self._n == 0 else 0)
        metrics.generation_tokens.labels(model).inc(output.token is not None)
        metrics.drafted_tokens.labels(model).inc(output.drafted)
        metrics.accepted_tokens.labels(model).inc(output.saved_pass)
        if output.finish_reason:
            seconds = now - self._running.pop(output.sequence)
            metrics.running.dec()
            metrics.replies.labels(model, output.finish_reason).inc()
            if later := output.completion_tokens - (output.token is not None):
                metrics.per_token.labels(model).observe(seconds / later)
