"""Reads the source before the work, and the result after it."""

from collections.abc import Container
from pathlib import Path

import torch

from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.formats.reader import Checkpoint
from quantui.formats.writer import require_finite
from quantui.models.registry import model_spec
from quantui.models.validation import check_tensors
from quantui.sources.dtypes import DTYPES
from quantui.sources.headers import read_range


def check_source(checkpoint: Checkpoint, on_step: OnStep, skipped: Container[str] = ()) -> None:
    """A NaN in the last tensor should not wait until every block before it is done."""
    floats = {name: info for name, info in checkpoint.tensors.items() if info.is_float and name not in skipped}
    done, total = 0, sum(info.nbytes for info in floats.values())
    on_step(0, total)
    for name, info in floats.items():
        if place := checkpoint.place(name):
            for chunk in read_range(*place, info.nbytes):
                require_finite(name, torch.frombuffer(chunk, dtype=DTYPES[info.dtype]))
        else:
            require_finite(name, checkpoint.tensor(name))
        done += info.nbytes
        on_step(done, total)


def read_back(folder: Path, trust_remote_code: bool) -> Checkpoint:
    """The writers have compared every tensor's bytes. This opens the whole as a loader would."""
    try:
        written = Checkpoint.open(folder, trust_remote_code=trust_remote_code)
        check_tensors(written.source, model_spec(written.source))
        written.tokenizer()
    except QuantUIError as error:
        raise QuantUIError(
            f"The result fails its check, so it stays unfinished. Please report this: {error}"
        ) from error
    return written
