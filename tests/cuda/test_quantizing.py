"""Jobs on a GPU against the same jobs on the CPU. The GPU is real if there is one, and pretend if not."""

import pytest
import torch
from safetensors.torch import load_file

import quantui
from quantui.core.errors import QuantUIError
from quantui.models.loaded import BlockSublayer, LoadedSublayer
from quantui.pipeline import blocks, gpu_trial, journal
from tests.cuda.pretend import PretendGpus
from tests.models.sweep import distance, streamed_logits
from tests.models.tiny_configs import save_tiny_family

QUICK = {"samples": 4, "length": 64, "effort": "fast"}


@pytest.fixture(autouse=True)
def short_trial(monkeypatch):
    """Triton's interpreter is slow, and the column loop has tests of its own."""

    def in_plain_torch(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("quantui.methods.gptq.fused_kernel", lambda *arguments: None)
            return gptq(*arguments)

    gptq = gpu_trial.gptq
    if not torch.cuda.is_available():
        monkeypatch.setattr(gpu_trial, "gptq", in_plain_torch)


@pytest.fixture
def job(tiny_model, tmp_path_factory):
    source = tiny_model("qwen2", num_hidden_layers=1, use_sliding_window=True, sliding_window=40, max_window_layers=0)
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text(" ".join(str(number**3) for number in range(60)))

    def run(device, **options):
        output = tmp_path_factory.mktemp("result")
        return quantui.quantize(source, output, device=device, report_text=text, **QUICK | options)

    return run


@pytest.mark.parametrize(
    "options",
    [{"group_size": 128}, {"method": "awq", "asymmetric": True}, {"method": "rtn", "target_size": "220kB"}],
    ids=["gptq", "awq", "rtn to a size"],
)
def test_a_gpu_quantizes_as_well_as_the_cpu(gpus, job, caplog, options):
    expected = job("cpu", **options)
    with gpus():
        found = job("cuda", **options)
    assert found.report.kl == pytest.approx(expected.report.kl, rel=0.3)
    assert found.report.source_ppl == pytest.approx(expected.report.source_ppl, rel=1e-4)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_running_out_of_vram_shrinks_the_batch_and_carries_on(gpus, job, monkeypatch, caplog):
    capture, options = LoadedSublayer.capture, {"method": "awq", "samples": 8}

    def hungry(sublayer, batch, *paths):
        if batch.shape[:2].numel() > 128:
            torch.empty(1 << 40, dtype=torch.uint8, device=batch.device)
        return capture(sublayer, batch, *paths)

    expected = job("cpu", **options)
    monkeypatch.setattr(LoadedSublayer, "capture", hungry)
    with gpus():
        found = job("cuda", **options, report=False)
    monkeypatch.undo()
    assert "activations now wait in RAM" in caplog.text
    assert "batches shrink to 128 tokens" in caplog.text
    scores = [quantui.evaluate(each.output, windows=2, length=64).kl for each in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=0.1)


@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe"])
def test_any_family_carries_on_when_the_gpu_runs_out(tmp_path, monkeypatch, caplog, family):
    save_tiny_family(tmp_path / "source", family, num_hidden_layers=1)
    job = QUICK | {"effort": "balanced", "report": False}
    expected = quantui.quantize(tmp_path / "source", tmp_path / "expected", device="cpu", **job).output
    monkeypatch.setattr("quantui.methods.gptq.fused_kernel", lambda *arguments: None)
    forward = BlockSublayer.forward

    def hungry(sublayer, batch):
        if batch.shape[:2].numel() > 128 and batch.device.type != "cpu":
            raise torch.OutOfMemoryError
        return forward(sublayer, batch)

    monkeypatch.setattr(BlockSublayer, "forward", hungry)
    with PretendGpus():
        found = quantui.quantize(tmp_path / "source", tmp_path / "found", device="cuda", **job).output
    errors = [distance(streamed_logits(each), streamed_logits(tmp_path / "source")) for each in (found, expected)]
    assert "batches shrink to 128 tokens" in caplog.text
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


def test_a_gpu_saves_only_some_blocks_and_resumes_from_the_last_of_them(gpus, tiny_model, tmp_path, monkeypatch):
    source, write, begun = tiny_model(num_hidden_layers=3), blocks._write_sublayer, []
    options = {"method": "awq", "samples": 2, "length": 16, "effort": "fast", "report": False, "device": "cuda"}

    def failing_once(quantizer, sublayer, *rest):
        if sublayer.number == 0:
            begun.append(sublayer.block)
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        return write(quantizer, sublayer, *rest)

    with gpus():
        monkeypatch.setattr(journal, "_WORK_PER_COMMIT", 0)
        expected = quantui.quantize(source, tmp_path / "unbroken", **options)
        monkeypatch.setattr(journal, "_WORK_PER_COMMIT", 1e9)
        monkeypatch.setattr(blocks, "_write_sublayer", failing_once)
        with pytest.raises(KeyboardInterrupt):
            quantui.quantize(source, tmp_path / "resumed", **options)
        found = quantui.quantize(source, tmp_path / "resumed", **options)
    assert begun == [0, 1, 2, 1, 2]
    torch.testing.assert_close(
        *(load_file(each.output / "model.safetensors") for each in (found, expected)), rtol=0, atol=0
    )


def test_a_gpu_that_miscomputes_is_given_no_job(gpus, job, monkeypatch, caplog):
    solve = torch.linalg.solve_triangular

    def faulty(matrix, *arguments, **options):
        return solve(matrix, *arguments, **options) * (1 if matrix.device.type == "cpu" else 1.1)

    expected = job("cpu", report=False).output / "model.safetensors"
    monkeypatch.setattr(torch.linalg, "solve_triangular", faulty)
    with gpus():
        with pytest.raises(QuantUIError, match=r"a solved system differed from the CPU's.*--device cpu"):
            job("cuda")
        found = job("auto", report=False).output / "model.safetensors"
    assert found.read_bytes() == expected.read_bytes()
    assert "Using the CPU, since the GPU cannot be trusted" in caplog.text
