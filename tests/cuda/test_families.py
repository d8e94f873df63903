"""Each described family on the `cuda` backend against transformers, on a real GPU if there is one."""

import numpy as np
import pytest
import torch

from quantui.backends.cuda import agreement, decoder
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.parts import inseparable_runs
from quantui.backends.cuda.placement import Share, place, planned_demand
from quantui.backends.cuda.rewinding import Rewinder
from quantui.backends.cuda.support import model_obstacle
from quantui.backends.cuda.weights import StoredWeights
from quantui.backends.decoder import Step
from quantui.backends.opening import open_decoder
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.hardware.gpu import Gpu
from quantui.models.registry import running_spec
from tests.backends.test_families import TOKENS, transformers_logits
from tests.cuda.pretend import PretendGpus
from tests.formats.gguf_family_cases import CASES


def every_case(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in CASES]


@pytest.fixture
def family(tiny_model, monkeypatch):
    monkeypatch.setattr(decoder, "kernel_problem", lambda device: "")
    return lambda name: tiny_model(CASES[name].model_type, **CASES[name].settings)


def opened(folder):
    return open_decoder(Checkpoint.open(folder), "cuda", 64, 1)[1]


def errors(backend, folder, passes):
    """Of each row of logits, for steps that all read one text."""
    found = np.concatenate([backend.forward(steps) for steps in passes])
    ends = [(step.position + len(step.tokens), step.outputs) for steps in passes for step in steps]
    expected = transformers_logits(folder, TOKENS[:32])[[row for end, count in ends for row in range(end - count, end)]]
    assert all(stage.graph_problem == "" for stage in backend.stages if isinstance(stage, GpuStage))
    return (torch.from_numpy(found) - expected).norm(dim=1) / expected.norm(dim=1)


def step(slot, first, end):
    return Step(slot, first, TOKENS[first:end], end - first)


@pytest.mark.parametrize("name", every_case("gpt_oss", "qwen3_5", "deepseek_v3"))
def test_the_reference_gives_transformers_logits(family, name):
    checkpoint = Checkpoint.open(family(name))
    spec, expected = running_spec(checkpoint.source), transformers_logits(family(name), TOKENS[:40])
    found = agreement._reference_logits(spec.graph, StoredWeights(checkpoint, 64, spec.tied), TOKENS[:40])
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize("name", every_case("gemma4-edge", "granite-4-h"))
def test_a_family_gives_transformers_logits(gpus, family, in_float32, name):
    """A prompt that is longer than a short window, a recorded step, and its replay."""
    folder = family(name)
    with gpus():
        found = errors(opened(folder), folder, [[step(0, 0, 27)], [step(0, 27, 28)], [step(0, 28, 29)]])
    assert found.max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma3", "qwen3_5", "lfm2", "granite-4-h", "deepseek_v3"])
def test_a_batch_over_the_cpu_and_a_gpu_may_go_back(gpus, family, in_float32, monkeypatch, name):
    folder = family(name)
    graph = running_spec(Checkpoint.open(folder).source).graph
    first, *others = (len(run) for run in inseparable_runs(graph))
    passes = [[step(0, 0, 9), step(1, 0, 2)], [step(1, 2, 3), step(0, 9, 10)], [step(0, 10, 11), step(1, 3, 4)]]
    passes += [[step(0, 6, 7), step(1, 4, 5)], [step(0, 7, 12)]]
    splits = [("cpu", "cuda:0"), ("cuda:0", "cuda:0")] if others else [("cuda:0",)]
    for devices in splits:
        shares = list(map(Share, devices, (first, sum(others))))
        monkeypatch.setattr(decoder, "place", lambda *_, shares=shares: shares)
        with gpus():
            assert errors(opened(folder), folder, passes).max() < 1e-4


@pytest.mark.parametrize(
    "name", ["lfm2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "qwen3_5"))]
)
def test_a_slot_goes_on_from_a_copy_of_anothers_bookmark(gpus, family, in_float32, monkeypatch, name):
    folder = family(name)
    blocks = running_spec(Checkpoint.open(folder).source).blocks
    monkeypatch.setattr(decoder, "place", lambda *_: [Share("cpu", 1), Share("cuda:0", blocks - 1)])
    with gpus():
        backend = opened(folder)
        backend.forward([step(0, 0, 6)])
        backend.bookmark(0)
        backend.forward([Step(0, 6, [7] * 5, 0)])
        backend.copy(0, 1, 6)
        backend.forward([Step(0, 0, [9] * 5, 0)])
        assert backend.reusable(1, 6) == 6
        assert errors(backend, folder, [[step(1, 6, 11)]]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-edge", "gpt_oss", "qwen3_5_moe", "deepseek_v3", "granite-4"])
def test_a_quantized_family_in_bf16_is_close_to_the_torch_backend(gpus, family, tiny_quantized, name):
    checkpoint = Checkpoint.open(tiny_quantized(CASES[name].model_type, 4, 32, False, **CASES[name].settings))
    passes = [[step(0, 0, 20)], [step(0, 20, 21)]]
    reference = open_decoder(checkpoint, "torch", 64, 1)[1]
    expected = np.concatenate([reference.forward(steps) for steps in passes])
    with gpus():
        backend = open_decoder(checkpoint, "cuda", 64, 1)[1]
        found = np.concatenate([backend.forward(steps) for steps in passes])
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.04


@pytest.mark.slow
def test_per_layer_inputs_reach_a_later_device(gpus, tiny_model, family, in_float32, monkeypatch):
    folder = tiny_model("gemma4_text", **CASES["gemma4-edge"].settings | {"num_kv_shared_layers": 0})
    monkeypatch.setattr(decoder, "place", lambda *_: [Share("cpu", 1), Share("cuda:0", 2), Share("cuda:0", 1)])
    with gpus():
        assert errors(opened(folder), folder, [[step(0, 0, 6)], [step(0, 6, 7)], [step(0, 7, 8)]]).max() < 1e-4


def test_blocks_that_share_a_cache_share_a_device(family):
    needs = planned_demand(running_spec(Checkpoint.open(family("gemma4-edge")).source), None, 64)
    assert [run.blocks for run in needs.runs] == [4]
    assert place(needs, [Gpu(0, "Small", needs.least - 1, needs.least - 1)]) == [Share("cpu", 4)]
    assert "the last 4 blocks" in needs.shortage


def test_what_it_cannot_take_is_refused_with_the_reason(family):
    spec = running_spec(Checkpoint.open(family("phi3-long")).source)
    assert model_obstacle(spec, 64) == ""
    assert "change past a context of 64" in model_obstacle(spec, 65)
    with PretendGpus(10**8), pytest.raises(QuantUIError, match="must fit wholly in VRAM"):
        opened(family("mixtral"))


def test_a_state_is_made_again_when_a_step_goes_back_or_a_pass_fails():
    rewinder, passes = Rewinder(pytest.fail), []

    def fail(steps):
        raise MemoryError

    rewinder.run([Step(0, 0, TOKENS[:200], 1)], passes.append)
    assert [rewinder.reusable(0, position) for position in (200, 199)] == [200, 0]
    rewinder.run([Step(0, 200, [1], 1), Step(1, 0, [2], 1)], passes.append)
    assert len(passes) == 2
    rewinder.run([Step(0, 190, [3], 1)], passes.append)
    assert passes[2:] == [[Step(0, 0, TOKENS[:180], 0)], [Step(0, 180, TOKENS[180:190], 0)], [Step(0, 190, [3], 1)]]
    with pytest.raises(MemoryError):
        rewinder.run([Step(1, 1, [4], 1)], fail)
    rewinder.run([Step(1, 1, [4], 1)], passes.append)
    assert passes[5:] == [[Step(1, 0, [2], 0)], [Step(1, 1, [4], 1)]]
    rewinder.release(1)
    with pytest.raises(ValueError, match="past the end"):
        rewinder.run([Step(1, 1, [4], 1)], passes.append)


def test_going_back_starts_from_a_bookmark_while_its_text_stands():
    events = []
    rewinder = Rewinder(events.append)
    rewinder.run([Step(7, 0, TOKENS[:40], 1)], list)
    rewinder.bookmark(7)
    rewinder.run([Step(7, 40, TOKENS[40:60], 1)], list)
    assert [rewinder.reusable(7, position) for position in (60, 50, 39)] == [60, 40, 0]
    rewinder.run([Step(7, 50, [1], 1)], events.append)
    assert events == [7, [Step(7, 40, TOKENS[40:50], 0)], [Step(7, 50, [1], 1)]]
    rewinder.run([Step(7, 39, [1] * 10, 1)], list)
    assert rewinder.reusable(7, 45) == 0
