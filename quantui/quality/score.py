"""KL, top-1 agreement and perplexity of a quantized model against its source, with both streamed from disk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantui.activations import Activations, Store
from quantui.calibration.text import held_out_text, read_text
from quantui.errors import QuantUIError
from quantui.families.streamed import StreamedModel
from quantui.paths import typed_path
from quantui.planning.footprint import LOGIT_ROWS, windows_per_batch
from quantui.quality.record import Report
from quantui.tracker import SCORING, Tracker

BUILT_IN_TEXT = "built-in held-out text"
_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class ScoringText:
    name: str
    windows: Tensor


def scoring_text(tokenizer: PreTrainedTokenizerBase, path: str | Path | None, count: int, length: int) -> ScoringText:
    """`count` evenly spaced windows of `length` tokens. A text shorter than one window is taken whole."""
    name, text = (BUILT_IN_TEXT, held_out_text()) if path is None else (typed_path(path).name, read_text(path))
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(tokens) < 2:
        raise QuantUIError(f"{name} is too short to score. Give a text of a few thousand words.")
    length = min(length, len(tokens))
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    return ScoringText(name, windows[:: max(1, len(windows) // count)][:count].clone())


def streamed_logits(model: StreamedModel, windows: Tensor, store: Store, step: Callable[[], None]) -> Iterator[Tensor]:
    """The logits for every position but each window's last, some rows at a time. Calls `step` after each block."""
    hidden = Activations(store, map(model.embed, windows.split(windows_per_batch(windows.shape[1]))))
    for index in range(model.architecture.blocks):
        for layout in model.layouts(index):
            branch = model.branch(index, layout)
            for number, batch in enumerate(hidden):
                hidden[number] = branch(batch)
            del branch
        step()
    norm = model.final_norm()
    for batch in hidden:
        for window in norm(batch):
            yield from map(model.logits, window[:-1].split(LOGIT_ROWS))
    hidden.clear()


@torch.no_grad()
def score(
    source: StreamedModel,
    quantized: StreamedModel | Callable[[list[int]], Tensor],
    text: ScoringText,
    store: Store,
    tracker: Tracker,
) -> Report:
    """`quantized` is streamed in float32 like the source, or is a loaded model's logits function."""
    streamed = 1 + isinstance(quantized, StreamedModel)
    step = tracker.counter(SCORING, "steps", streamed * source.architecture.blocks + len(text.windows))
    wanted = streamed_logits(source, text.windows, store, step)
    if isinstance(quantized, StreamedModel):
        given = streamed_logits(quantized, text.windows, store, step)
    else:
        given = (rows for window in text.windows for rows in quantized(window.tolist())[:-1].split(LOGIT_ROWS))

    sums = torch.zeros(4, dtype=torch.float64)
    for window in text.windows:
        for targets in window[1:].split(LOGIT_ROWS):
            sums += _compare(next(wanted), next(given).to(source.device), targets.to(source.device))
        step()
    positions = text.windows[:, 1:].numel()
    kl, top1, source_loss, loss = (sums / positions).tolist()
    if not all(map(math.isfinite, (kl, source_loss, loss))):
        raise QuantUIError("The models' outputs on this text are not finite. Check that the source model works.")
    return Report(max(kl, 0.0), top1, _perplexity(loss), _perplexity(source_loss), text.windows.numel(), text.name)


def _compare(wanted: Tensor, given: Tensor, targets: Tensor) -> Tensor:
    """The sums of KL, of agreements, and of each model's loss."""
    sums = torch.zeros(4, dtype=torch.float64)
    for first in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        want, got, target = wanted[rows].log_softmax(-1), given[rows].log_softmax(-1), targets[rows, None]
        parts = (
            want.exp() * (want - got),
            want.argmax(-1) == got.argmax(-1),
            -want.gather(1, target),
            -got.gather(1, target),
        )
        sums += torch.stack([part.sum().double() for part in parts]).cpu()
    return sums


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond this a float overflows.
