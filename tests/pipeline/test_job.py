import itertools
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantui
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.methods import gptq_quantizer
from quantui.methods.hessian import factorize
from quantui.pipeline import job
from quantui.pipeline.workspace import discard_partial, open_workspace
from quantui.results.record import read_record
from tests.tiny_models import FAMILIES

QUICK = {"samples": 4, "length": 128, "report": False}
TOKENS = torch.randint(259, (2, 64), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_by_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


def relative_error(result, source):
    expected = logits_by_transformers(source)
    return float((logits_by_transformers(result) - expected).norm() / expected.norm())


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
        ("mistral", {"sliding_window": 16, "dtype": torch.float16}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 64}),
    ],
)
def test_at_8_bits_a_folded_result_is_still_the_original(tiny_model, tmp_path, family, overrides, method):
    source = tiny_model(family, **overrides)
    result = quantui.quantize(source, tmp_path, method=method, bits=8, **QUICK)
    assert result.warnings == []
    assert relative_error(tmp_path, source) < 0.03
    norm = "model.layers.0.input_layernorm.weight"
    assert not torch.equal(tensors(tmp_path)[norm], tensors(source)[norm])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        *(("llama", {"bits": bits, "group_size": 32, "asymmetric": True}) for bits in (2, 3, 4, 8)),
        ("llama", {"bits": 3, "group_size": 64}),
        ("qwen2", {"target_size": "320kB"}),
    ],
)
def test_transformers_reads_the_weights_that_we_read(tiny_model, tmp_path, family, options):
    source = tiny_model(family)
    quantui.quantize(source, tmp_path, method="rtn", **options, **QUICK)
    ours, model = Checkpoint.open(tmp_path), AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            assert f"{name}.weight" not in ours.tensors
            module.weight.data = ours.dense(name)
    torch.testing.assert_close(logits_by_transformers(tmp_path), model(TOKENS).logits, atol=1e-4, rtol=0)


def test_each_method_improves_on_the_one_before(tiny_model, tmp_path):
    source, scores = tiny_model(), []
    for method, effort in [("rtn", "fast"), ("awq", "balanced"), ("gptq", "fast"), ("gptq", "best")]:
        output = tmp_path / f"{method}-{effort}"
        quantui.quantize(source, output, method=method, effort=effort, samples=16, length=128, report=False)
        scores.append(quantui.evaluate(output, windows=8, length=128).kl)
    assert all(better < 0.95 * worse for worse, better in itertools.pairwise(scores)), scores


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_keep_basis_changes_nothing_but_the_rounding(tiny_model, tmp_path, method):
    source = tiny_model("qwen2")
    quantui.quantize(source, tmp_path, method=method, bits=8, keep_basis=True, **QUICK)
    ours = Checkpoint.open(tmp_path)
    for name, tensor in tensors(source).items():
        if name.endswith("_proj.weight"):
            assert (ours.dense(name.removesuffix(".weight")) - tensor).norm() < 0.03 * tensor.float().norm()
        else:
            assert torch.equal(ours.tensor(name), tensor)
    assert "adapters" not in (tmp_path / "README.md").read_text()


def test_a_fold_that_changes_the_branch_is_undone_and_reported(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(gptq_quantizer, "head_rotations", lambda heads, size, generator: torch.rand(heads, size, size))
    source = tiny_model("qwen2")
    result = quantui.quantize(source, tmp_path, bits=8, **QUICK)
    assert [warning.split()[0] for warning in result.warnings] == [f"model.layers.{n}.self_attn" for n in (0, 1)]
    assert relative_error(tmp_path, source) < 0.03


def test_everything_but_the_linears_is_carried_over(model_copy, tmp_path):
    source = model_copy(edit=lambda tensors: tensors.update({"extra.table": torch.arange(5)}))
    (source / "LICENSE").write_bytes(b"\xef\xbb\xbfterms\r\n")
    (source / "pytorch_model.bin").write_bytes(b"old weights")
    output = quantui.quantize(source, tmp_path / "结果 1", **QUICK).output

    kept = {path.name for path in source.iterdir()} - {"config.json", "model.safetensors", "pytorch_model.bin"}
    assert {"LICENSE", "tokenizer.json", "chat_template.jinja", "generation_config.json"} <= kept
    written = {"config.json", "model.safetensors", "quantui.json", "README.md"}
    assert {path.name for path in output.iterdir()} == kept | written
    assert all((output / name).read_bytes() == (source / name).read_bytes() for name in kept)
    config = json.loads((output / "config.json").read_text())
    del config["quantization_config"]
    assert config == json.loads((source / "config.json").read_text())
    for name in ("extra.table", "lm_head.weight", "model.embed_tokens.weight"):
        assert torch.equal(tensors(output)[name], tensors(source)[name])
    assert "adapters" in (output / "README.md").read_text()
    assert str(source.parent) not in (output / "README.md").read_text()


def test_a_job_reports_progress_and_records_its_result(tiny_model, tmp_path):
    seen = []
    result = quantui.quantize(tiny_model(), tmp_path, samples=3, length=64, on_progress=seen.append)
    assert [step.done for step in seen if step.stage == "Quantizing"] == [0, 1, 2]
    fractions = [step.fraction for step in seen]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1], seen[-1].seconds_left) == (0, 1, 0)

    record = read_record(tmp_path)
    assert (record.calibration_tokens, record.report) == (192, result.report)
    assert record.size_bytes == (tmp_path / "model.safetensors").stat().st_size
    assert quantui.evaluate(tmp_path, windows=8).kl == pytest.approx(result.report.kl)


def test_activations_on_disk_give_the_same_tensors(tiny_model, tmp_path, monkeypatch):
    quantui.quantize(tiny_model(), tmp_path / "memory", **QUICK)
    store = job.Store
    monkeypatch.setattr(job, "Store", lambda folder, budget, device: store(folder, 0, device))
    quantui.quantize(tiny_model(), tmp_path / "disk", **QUICK)
    torch.testing.assert_close(tensors(tmp_path / "disk"), tensors(tmp_path / "memory"), atol=0, rtol=0)


def zero_some_groups(tensors):
    tensors["model.layers.0.mlp.gate_proj.weight"][:, :32] = 1e-9
    tensors["model.layers.0.mlp.up_proj.weight"][128:] = 0
    tensors["model.layers.0.mlp.down_proj.weight"][:, 128:] = 0
    tensors["model.layers.1.self_attn.v_proj.weight"][:32] = 0


def zero_norms(tensors):
    tensors["model.layers.0.input_layernorm.weight"][5] = 0
    tensors["model.layers.1.post_attention_layernorm.weight"][:] = 0


def huge_outputs(tensors):
    tensors["model.layers.0.mlp.down_proj.weight"][7] *= 1e5


@pytest.mark.parametrize("options", [{"method": "awq"}, {}, {"effort": "best"}], ids=str)
@pytest.mark.parametrize("damage", [zero_some_groups, zero_norms, huge_outputs])
def test_awkward_weights_still_give_a_faithful_result(model_copy, tmp_path, damage, options):
    source = model_copy(edit=damage)
    result = quantui.quantize(source, tmp_path / "result", bits=8, group_size=32, **options, **QUICK)
    # Where a huge channel crosses zero, any error at all flips a token's output, so the worst 2% are left out.
    expected = logits_by_transformers(source)
    errors = (logits_by_transformers(result.output) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.98) < 0.03
    expected = {
        zero_some_groups: ["64 of 128 input channels were always zero .*: model.layers.1.self_attn.o_proj"],
        zero_norms: [
            "1 of 128 input channels were always zero .*: model.layers.0.self_attn.q_proj",
            "Rounded to nearest, since calibration gave no usable inputs: model.layers.1.mlp.gate_proj",
            "Rounded to nearest, since calibration gave no usable inputs: model.layers.1.mlp.down_proj",
        ],
        huge_outputs: [],
    }[damage]
    assert all(itertools.starmap(re.match, zip(expected, result.warnings, strict=True))), result.warnings


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_hessian_that_overflows_is_reported_and_spoils_no_tensor(model_copy, tmp_path, method):
    def edit(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][5] *= 1e20
        for reader in ("gate_proj", "up_proj"):
            tensors[f"model.layers.1.mlp.{reader}.weight"][:, 5] *= 1e-20

    result = quantui.quantize(model_copy(edit=edit), tmp_path / "result", method=method, **QUICK)
    assert "Rounded to nearest, since their inputs overflow: model.layers.1.mlp.gate_proj" in " ".join(result.warnings)
    assert all(tensor.isfinite().all() for tensor in tensors(result.output).values())


def test_weights_beyond_the_largest_scale_are_reported(model_copy, tmp_path):
    source = model_copy(edit=lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(1e7))
    (warning,) = quantui.quantize(source, tmp_path / "result", method="rtn", **QUICK).warnings
    assert warning.endswith("were clipped: model.layers.1.mlp.up_proj.")


def test_a_hessian_that_needs_more_damping_is_reported(tiny_model, tmp_path, monkeypatch):
    def indefinite(hessian, *schemes):
        return factorize(hessian + 2 * torch.diag(hessian.diagonal()).flip(0), *schemes)

    monkeypatch.setattr(gptq_quantizer, "factorize", indefinite)
    warnings = quantui.quantize(tiny_model(), tmp_path, effort="fast", **QUICK).warnings
    assert re.match(r"The Hessian was singular, so it took 100? times the usual damping: model.layers.0", warnings[0])


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_one_repeated_word_is_poor_calibration_but_no_failure(tiny_model, tmp_path, method):
    (tmp_path / "text.txt").write_text("a" * 600)
    source, output = tiny_model(), tmp_path / "result"
    quantui.quantize(source, output, method=method, bits=8, calibration=tmp_path / "text.txt", **QUICK)
    assert relative_error(output, source) < 0.05


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_a_nan_in_the_source_is_named_and_leaves_nothing(model_copy, tmp_path, monkeypatch, name, method):
    monkeypatch.setattr("quantui.pipeline.journal.SECONDS_AT_STAKE", 0)
    source = model_copy(edit=lambda tensors: tensors[name][3].fill_(torch.nan))
    with pytest.raises(QuantUIError, match=f"{name} holds NaN"):
        quantui.quantize(source, tmp_path / "result", method=method, **QUICK)
    assert not (tmp_path / "result").exists()


def test_nothing_is_overwritten(tiny_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output, message in [(tmp_path, "not empty"), (tiny_model(), "not empty"), (tmp_path / "notes.txt/a", "a file")]:
        with pytest.raises(QuantUIError, match=message):
            quantui.quantize(tiny_model(), output, method="rtn")
    discard_partial(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_two_jobs_cannot_share_a_folder(tiny_model, tmp_path):
    with open_workspace(tmp_path) as first:
        with pytest.raises(QuantUIError, match="Another job"):
            quantui.quantize(tiny_model(), tmp_path, method="rtn")
        discard_partial(tmp_path)
        assert first.result.is_dir()
