"""Failures that were reported on other tools, in miniature and through the commands."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quantui.cli.main import main
from quantui.formats.reader import Checkpoint
from tests.formats import by_hand

TOKENS = torch.randint(259, (2, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def run(capsys):
    def command(*words):
        assert not main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out)

    return command


@torch.no_grad()
def distance(folder, original):
    """Between transformers' logits for each, as a share of the original's."""
    found, wanted = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(TOKENS).logits for each in (folder, original)
    )
    return float((found - wanted).norm() / wanted.norm())


def zero_some_groups(tensors):
    for name, tensor in tensors.items():
        if "gate_proj" in name or "up_proj" in name:
            tensor[:16] = 0
            tensor[16:32] *= 1e-8  # These are 0 in fp16.
            tensor[:, 128:] *= 0 if ".0." in name else 1e-8
        elif "down_proj" in name:
            tensor[:, 128:256] = 0


def test_awq_of_a_qwen2_with_zero_groups_on_three_datasets_for_two_gpus(model_copy, tmp_path, run):
    """As reported against ms-swift. Like Qwen2-72B's, this MLP has an odd number of groups."""
    source = model_copy("qwen2", edit=zero_some_groups, hidden_size=256, head_dim=64, intermediate_size=384)
    turns = [{"from": "human", "value": "Is it late?"}, {"from": "gpt", "value": "Not yet."}]
    rows = {
        "alpaca-zh.json": {"instruction": "翻译这句话。", "input": "Good morning", "output": "早上好。"},
        "alpaca-en.json": {"instruction": "Name a colour.", "input": "", "output": "Green."},
        "sharegpt.json": {"id": "1", "conversations": turns},
    }
    options = ["--method", "awq", "--format", "awq", "--bits", 4, "--samples", 128, "--length", 16]
    for name, row in rows.items():
        (tmp_path / name).write_text(json.dumps([row] * 50, ensure_ascii=False), encoding="utf-8")
        options += ["--calibration", tmp_path / name]
    assert run("plan", source, *options)["tensor_parallel_sizes"] == [1]
    options += ["--tensor-parallel", 2]
    assert run("plan", source, *options)["tensor_parallel_sizes"] == [1, 2]

    result = run("quantize", source, "-o", tmp_path / "out", *options, "--no-report")
    assert [use["tokens"] for use in result["calibration"]] == [43 * 16, 43 * 16, 42 * 16]
    written = Checkpoint.open(tmp_path / "out")
    assert written.config["intermediate_size"] == 512
    scales = [written.tensor(name) for name in written.tensors if name.endswith(".scales")]
    assert len(scales) == 14
    assert all(each.dtype == torch.float16 and each.isfinite().all() and each.all() for each in scales)
    for block in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up, down = (written.dense(f"{block}.{part}_proj") for part in ("gate", "up", "down"))
        assert not any(each.any() for each in (gate[:16], up[:16], gate[384:], up[384:], down[:, 384:]))
    run("convert", tmp_path / "out", "-o", tmp_path / "float", "--format", "float")
    run("quantize", source, "-o", tmp_path / "plain", "--method", "rtn", "--format", "float", "--no-report")
    assert distance(tmp_path / "float", source) < distance(tmp_path / "plain", source)


def test_gptq_on_a_cpu_of_a_qwen2_that_came_as_awq(tiny_model, tmp_path, run, monkeypatch):
    """As reported against xFasterTransformer. Like Qwen2.5-0.5B, this model's head is its embedding table."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    original, awq = tiny_model("qwen2", tie_word_embeddings=True), tmp_path / "awq"
    quick = ["--samples", 8, "--length", 64, "--no-report"]

    def quantize(source, name, *options):
        return run("quantize", source, "-o", tmp_path / name, *quick, *options)

    quantize(original, "awq", "--method", "awq", "--format", "awq", "--asymmetric")
    plan = run("plan", awq, "--format", "gptq")
    assert plan["device"] == "cpu"
    assert any("already quantized" in note for note in plan["notes"])

    (warning,) = quantize(awq, "same", "--format", "gptq", "--asymmetric")["warnings"]
    assert "converted exactly" in warning
    before, after = (load_file(folder / "model.safetensors") for folder in (awq, tmp_path / "same"))
    modules = [name.removesuffix(".qweight") for name in before if name.endswith(".qweight")]
    assert len(modules) == 14
    for module in modules:
        assert torch.equal(
            by_hand.read_linear(before, module, "gemm", 4), by_hand.read_linear(after, module, "gptq_v2", 4)
        )

    (warning,) = quantize(awq, "again", "--format", "gptq")["warnings"]
    assert "float original would give a better result" in warning

    quantize(original, "scaled", "--method", "awq", "--format", "float")
    name = "model.layers.0.mlp.up_proj"
    assert not torch.equal(Checkpoint.open(tmp_path / "scaled").dense(name), Checkpoint.open(original).dense(name))
    assert distance(tmp_path / "scaled", original) < 0.03
    assert quantize(tmp_path / "scaled", "result", "--method", "gptq", "--format", "gptq")["warnings"] == []
    for name in ("result", "again"):
        run("convert", tmp_path / name, "-o", tmp_path / f"{name}-float", "--format", "float")
    assert distance(tmp_path / "result-float", original) < distance(tmp_path / "again-float", original)
