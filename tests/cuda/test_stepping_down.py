"""What happens when the hardware lets the CUDA path down, on pretend GPUs."""

import runpy
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch

from quantui import probe
from quantui.backends.cuda import decoder, selftest, support, sweep
from quantui.backends.cuda.agreement import disagreement, trial_steps
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.int4 import KernelChooser
from quantui.backends.cuda.linear import TritonLinear
from quantui.backends.cuda.parts import Part
from quantui.backends.cuda.weights import Stack, StoredWeights
from quantui.backends.decoder import Step
from quantui.backends.registry import list_backends
from quantui.calibration.activations import Activations, Store
from quantui.cli.summaries import of_probe
from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.engine.model import load
from quantui.formats.reader import Checkpoint
from quantui.hardware.gpu import Gpu
from quantui.hardware.memory import Budget
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize
from quantui.methods.observer import Observer
from quantui.models.registry import running_spec
from quantui.models.streamed import StreamedModel
from tests.cuda import pretend
from tests.cuda.pretend import PretendGpus
from tests.formats.gguf_family_cases import MULTIPLIERS

GPU = torch.device("cuda:0")


@pytest.fixture
def small(tiny_model, monkeypatch):
    monkeypatch.setattr(decoder, "kernel_problem", lambda device: "")
    monkeypatch.setattr(decoder, "TOKENS_FOR_EACH_KERNEL", [1])
    return tiny_model(num_hidden_layers=1, hidden_size=96, intermediate_size=32, num_attention_heads=2)


def fail(*arguments, **options):
    raise RuntimeError("It broke.\nAnd here is much more about it.")


def test_the_pretend_gpus_keep_the_rules():
    with PretendGpus(10**9, 10**9) as gpus:
        first, second = torch.ones(8, 32, device=GPU), torch.ones(8, 32).to("cuda:1")
        assert (first + 1).device == GPU
        for other in (second, torch.ones(32)):
            with pytest.raises(AssertionError, match="is given tensors on"):
                first + other
        with pytest.raises(AssertionError, match="wrong device"):
            TritonLinear(Stack([torch.ones(32, 32)], [None]), second.device).add_to_residual(second, second)
        with pytest.raises(AssertionError, match="during a capture"):
            Recorder(GPU).capture(lambda: float(first.sum()))
        assert gpus.peak[GPU] == 2 * first.nbytes


def test_a_decoding_step_is_one_replay_and_no_launch_but_the_heads(small):
    with PretendGpus() as gpus:
        model = load(small, context=8)
        gpus.launches.clear()
        gpus.replays = 0
        for position in range(3):
            model._decoder.forward([Step(0, position, [5], 1)])
    assert (model.backend, gpus.replays, gpus.launches) == ("cuda", 3, {"vector_product": 3})


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen3", {}), ("granite", MULTIPLIERS), ("phi3", {})])
def test_a_plain_block_is_seven_launches_and_nothing_of_torchs(tiny_model, family, changes):
    checkpoint = Checkpoint.open(tiny_model(family, **changes))
    part = Part(running_spec(checkpoint.source).graph, range(1, 2))
    with PretendGpus(hollow=True) as gpus:
        stage = GpuStage(part, StoredWeights(checkpoint, 512, tied=False), GPU, lambda linear, norm: linear)
        stage.graph_problem = "So that the step runs once."
        gpus.operators.clear()
        stage.run({part.given[0]: torch.ones(1, 128)}, [Step(0, 0, [5], 1)])
    assert gpus.launches == {"vector_product": 4, "rotate_and_cache": 1, "attend": 1, "join_splits": 1}
    assert gpus.operators <= {"empty", "new_empty", "slice", "select"}


@pytest.mark.parametrize(
    ("method", "fault", "reason"), [("capture_begin", fail, "It broke."), ("replay", lambda graph: None, "differs")]
)
def test_a_failed_graph_leaves_plain_launches(small, monkeypatch, caplog, method, fault, reason):
    expected = load(small, backend="torch").logits([5])
    monkeypatch.setattr(pretend._Graph, method, fault)
    with PretendGpus():
        found = load(small, backend="cuda", context=8).logits([5])
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert "without a CUDA graph" in caplog.text and reason in caplog.text and "much more" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "reason"), [(fail, "could not run on cuda:0. RuntimeError: It broke."), (None, "self-test")]
)
def test_kernels_that_fail_or_miscompute_send_chat_to_the_cpu(small, monkeypatch, caplog, fault, reason):
    monkeypatch.setattr(decoder, "kernel_problem", selftest.kernel_problem.__wrapped__)
    monkeypatch.setattr(TritonLinear, "add_to_residual", fault or (lambda linear, inputs, hidden, share: None))
    with PretendGpus():
        assert load(small).backend != "cuda"
    assert reason in caplog.text


def test_a_model_whose_logits_are_wrong_on_the_gpu_is_not_run_there(small, monkeypatch, caplog):
    """The fault is in one shape of layer, which the self-test's random block does not have."""
    read = TritonLinear.forward

    def spoil_the_head(wrong):
        def faulty(linear, hidden, norm):
            return wrong(read(linear, hidden, norm)) if linear.rows == 259 else read(linear, hidden, norm)

        monkeypatch.setattr(TritonLinear, "forward", faulty)

    with PretendGpus():
        spoil_the_head(lambda logits: logits.roll(1, 1))
        assert load(small, context=2).backend != "cuda"
        spoil_the_head(lambda logits: logits * float("nan"))
        with pytest.raises(QuantUIError, match="differ from the reference"):
            load(small, backend="cuda", context=2)
    assert "differ from the reference" in caplog.text


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_mixture_may_differ_in_a_token_but_not_in_a_kernel(tiny_model, tokens):
    checkpoint = Checkpoint.open(tiny_model("mixtral", num_local_experts=4))
    graph, weights = running_spec(checkpoint.source).graph, StoredWeights(checkpoint, 8, tied=False)
    steps = trial_steps([1, 5, 1], 8, 259)
    logits = load(checkpoint.source.folder, backend="torch").logits([token for step in steps for token in step.tokens])
    logits[3] *= -1
    assert disagreement(graph, weights, steps, logits.numpy()) == ""
    logits[[0, 6] if tokens == 1 else [1, 2]] *= -1
    assert "by 200%" in disagreement(graph, weights, steps, logits.numpy())


def test_a_gpu_that_is_too_small_or_fills_up(small):
    with PretendGpus(10**8), pytest.raises(QuantUIError, match=r"No GPU has the .* free that one block"):
        load(small, backend="cuda")
    with PretendGpus() as gpus:
        model = load(small, context=8)
        gpus.limit = gpus.used[GPU]
        with pytest.raises(QuantUIError, match="GPU ran out of memory"):
            model._decoder.forward([Step(1, 0, [5], 1)])
        with pytest.raises(QuantUIError, match=r"Loading onto the GPU failed. OutOfMemoryError"):
            load(small, backend="cuda")
        with pytest.raises(ValueError, match="do not fit"):
            model._decoder.forward([Step(0, 0, [5] * 9, 1)])


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_torchs_int4_kernel_is_checked_before_it_is_trusted(monkeypatch, caplog, fault):
    stack = Stack([round_to_nearest(torch.randn(8, 128), IntScheme(4, 128))], [None])
    monkeypatch.setattr(pretend, "_int4_pack", fail if fault == "missing" else lambda pairs, _: pairs << 4 | pairs >> 4)
    with PretendGpus():
        linear = TritonLinear(stack, GPU)
        assert KernelChooser(Recorder(GPU))(linear, None) is linear
    assert "Not using torch's int4 kernel" in caplog.text


@pytest.mark.parametrize("fault", [None, fail, lambda targets, *rest: (targets.round(), None)])
def test_gptq_launches_once_a_group_or_says_why_not(monkeypatch, caplog, fault):
    weight, inputs, scheme = torch.randn(40, 96), torch.randn(300, 96).cumsum(1), IntScheme(4, 32)
    expected = gptq(weight, factorize(inputs.T @ inputs, IntScheme(4, 32)), scheme, 4).codes()
    if fault:
        monkeypatch.setattr(sweep, "fused_sweep", fault)
    with PretendGpus() as gpus:
        weight, factor = weight.to(GPU), factorize((inputs.T @ inputs).to(GPU), IntScheme(4, 32))
        assert (gptq(weight, factor, scheme, 4).codes().cpu() == expected).float().mean() > 0.98
        assert ("plain torch" in caplog.text) == bool(fault)
        gpus.waits, gpus.launches["sweep_columns"] = 0, 0
        gptq(weight, factor, scheme, 4)
    assert (gpus.waits, gpus.launches["sweep_columns"]) == (0, 0 if fault else 3)


@torch.no_grad()
def test_sums_are_the_same_wherever_memory_runs_out(tiny_model, tmp_path):
    model, streams = StreamedModel(Checkpoint.open(tiny_model()), GPU), torch.randn(2, 2, 2, 128, 128)

    def sums(gpus, room):
        mlp, store = model.load(0, 1), Store(tmp_path, Budget(200_000, 10**6), GPU)
        quantized, original = (Activations(store, (batch.to(GPU) for batch in stream)) for stream in streams)
        factors = tuple(streams[0, ..., :1].abs().to(GPU))
        gpus.limit = gpus.used[GPU] - streams.nbytes + room
        paths = [each.paths[0] for each in mlp.spec.sets]
        observer = Observer(
            mlp, {"quantized": quantized, "original": original}, store, factors=dict.fromkeys(paths, factors)
        )
        found = [each.cpu() for each in observer.energies(paths).values()]
        observer.record_original()
        found += [each.cpu() for linears in mlp.spec.sets for each in observer.observe(linears)]
        gpus.limit = float("inf")
        return found + [batch.cpu() for batch in original], store.most_tokens

    with PretendGpus() as gpus:
        expected, shrunk = sums(gpus, 10**9)[0], set()
        for room in range(640_000, 1_900_000, 150_000):
            found, most_tokens = sums(gpus, room)
            shrunk.add(most_tokens)
            assert all(
                (ours - theirs).norm() < 1e-5 * theirs.norm() for ours, theirs in zip(found, expected, strict=True)
            )
        assert min(shrunk) < 128 and {128, float("inf")} <= shrunk
        with pytest.raises(QuantUIError, match="GPU ran out of memory"):
            sums(gpus, 150_000)


def test_the_probe_gives_the_self_tests_verdict_and_admits_that_no_gpu_has_run_it(monkeypatch):
    assert "has not run on hardware" in of_probe(probe())
    monkeypatch.setattr("quantui.backends.registry.self_test_problem", support.self_test_problem.__wrapped__)
    for status, reason in ((0, "It failed."), (-11, "Its self-test crashed with status -11. Last words")):
        with PretendGpus(), monkeypatch.context() as patch:
            patch.setattr(
                support,
                "subprocess",
                mock.Mock(
                    run=lambda *_, ended=status, **__: subprocess.CompletedProcess(
                        [], ended, "It failed.\n", "First\nLast words\n"
                    )
                ),
            )
            [cuda, *_] = list_backends()
        assert (cuda.available, cuda.reason, cuda.note) == (False, reason, support.NOT_RUN_ON_HARDWARE)


def test_without_a_usable_gpu_cuda_is_refused_before_the_model_is_looked_for(tmp_path):
    with PretendGpus() as gpus:
        gpus.gpus = [Gpu(0, "Tesla T4", 16 * 10**9, 16 * 10**9, (7, 5))]
        with pytest.raises(QuantUIError, match=r"Tesla T4 has compute capability 7.5"):
            load(tmp_path / "absent", backend="cuda")


def test_the_self_test_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(TritonLinear, "add_to_residual", fail)
    with PretendGpus(10**9, 2 * 10**9) as gpus:
        monkeypatch.setattr("quantui.hardware.gpu.probe_gpus", lambda: (gpus.gpus, ""))
        runpy.run_path(selftest.__file__, run_name="__main__")
    assert capsys.readouterr().out == "The Triton kernels could not run on cuda:1. RuntimeError: It broke.\n"
