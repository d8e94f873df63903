"""Pictures on the `cuda` backend against transformers, on a real GPU if there is one."""

import numpy as np
import pytest
import torch

import quantui
from quantui.backends.cuda import decoder
from quantui.backends.cuda.placement import Share
from quantui.backends.decoder import Step
from tests.engine.test_pictures import QUICK, RED, TALL, error, prompt, slow_unless
from tests.picture_models import PictureModel, asking

CHAT = [asking(RED, "&", TALL, "?")]


@pytest.mark.parametrize("devices", slow_unless(["cuda:0"], ["cuda:0", "cpu cuda:0"]))
@pytest.mark.parametrize("family", slow_unless(["gemma3"], QUICK))
def test_it_sees_what_transformers_sees(gpus, in_float32, tmp_path, monkeypatch, family, devices):
    """The last tokens are a recorded step and its replay, in a slot that was copied."""
    reference = PictureModel(tmp_path, family)
    tokens = prompt(quantui.load(reference.folder, backend="torch"), CHAT)
    end = len(tokens)

    def place(needs, gpus):
        first, *others = (run.blocks for run in needs.runs)
        return (
            [Share("cpu", first), Share("cuda:0", sum(others))]
            if "cpu" in devices and others
            else [Share("cuda:0", first + sum(others))]
        )

    monkeypatch.setattr(decoder, "place", place)
    with gpus():
        backend = quantui.load(reference.folder, backend="cuda", context=end + 2)._decoder
        found = [backend.forward([Step(0, 0, tokens, end)])]
        backend.copy(0, 1, end)
        found += [backend.forward([Step(1, position, [9], 1)]) for position in (end, end + 1)]
    assert error(torch.from_numpy(np.concatenate(found)), reference.logits(CHAT, [9, 9])) < 1e-3
