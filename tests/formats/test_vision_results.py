"""A vision-language model as GGUF: its text model in one file, and its tower in another beside it."""

import shutil

import pytest
import torch
from PIL import Image
from tokenizers import AddedToken
from transformers import AutoTokenizer

import quantui
from quantui.formats.gguf import projector_writer
from quantui.formats.gguf.modelfile import projectors_in
from quantui.formats.gguf.projector import Projector
from quantui.results.record import read_record
from quantui.results.shared_files import shared_files
from tests.formats.gguf_cases import CHATML, TEMPLATES, log_of, program, save_tokenizer
from tests.formats.test_gguf_families import PROMPT, error, in_llama_cpp
from tests.formats.vision_cases import VISION, save_vision_model

QUICK = {"samples": 2, "length": 64, "report": False}
WIDE = {"hidden_size": 256, "intermediate_size": 256}
IDEFICS3_MARKS = ["<fake_token_around_image>", "<global-img>", AddedToken("\n\n")]  # llama.cpp puts them by a picture.


def vision_source(folder, family, **text):
    settings = {"text_config": VISION[family]["text_config"] | text}
    if family == "qwen3_5":
        settings["vision_config"] = VISION[family]["vision_config"] | {"out_hidden_size": text["hidden_size"]}
    model = save_vision_model(folder, family, **settings)
    kind, added = "gemma" if family.startswith("gemma") else "qwen2", IDEFICS3_MARKS * (family == "idefics3")
    save_tokenizer(folder, kind, CHATML + added, "$A" if family == "qwen3_5" else "<s> $A", TEMPLATES["plain"])
    return model, AutoTokenizer.from_pretrained(folder).encode(PROMPT)


def text_file(folder):
    (file,) = set(folder.glob("*.gguf")) - set(projectors_in(folder))
    return file


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    vision_source(folder := tmp_path_factory.mktemp("idefics3"), "idefics3")
    return folder


def test_several_sizes_share_one_tower_that_survives_an_interruption(source, tmp_path, monkeypatch):
    options, output = {"format": "gguf", "target_size": "1MB,2MB", "method": "rtn"} | QUICK, tmp_path / "out"

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(projector_writer, "atomic_replace", interrupt)
        quantui.quantize(source, output, **options)
    result = quantui.quantize(source, output, **options)

    (tower,) = output.glob("mmproj*")
    converted = quantui.convert(source, tmp_path / "floats", format="gguf").output
    assert tower.read_bytes() == (converted / tower.name).read_bytes()
    assert result.size_bytes == sum(file.stat().st_size for file in output.glob("*.gguf") if file != tower)
    one_size = read_record(output).keeping(lambda size: size.name == "2MB")
    for shared, modelfile in (
        (shared_files(output, one_size), "Modelfile.2MB"),
        (shared_files(converted, None), "Modelfile"),
    ):
        assert shared.files[tower.name].size == tower.stat().st_size
        assert f"--mmproj {tower.name}`" in shared.card
        assert f"\nFROM ./{tower.name}\n" in shared.files[modelfile].head.decode()

    again = quantui.convert(converted, tmp_path / "again", format="gguf")
    assert [warning for warning in again.warnings if f"{tower.name} is left out" in warning]


def test_the_plan_counts_the_tower_on_the_disk_and_in_no_size(source, tmp_path, monkeypatch):
    options = {"method": "rtn", "format": "gguf", "report": False}
    plan, result = quantui.plan(source, **options), quantui.quantize(source, tmp_path / "out", **options)
    (tower,) = projectors_in(result.output)
    assert 0 <= plan.companion_bytes - tower.stat().st_size < 10_000
    assert 0 <= plan.output_bytes - result.size_bytes < 10_000
    assert [note for note in plan.notes if tower.name in note]
    assert plan.can_quantize
    monkeypatch.setattr(Projector, "nbytes", 2 * plan.available_disk_bytes)
    assert "of disk at" in quantui.plan(source, **options).problems[0]


GEMMA_4_EDGE = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4_EDGE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_4_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA_4_MIXTURE |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "text"),
    [
        pytest.param("idefics3", {}, id="idefics3"),
        pytest.param("qwen3_5", {}, id="qwen3_5"),
        pytest.param("gemma3", {"num_hidden_layers": 6}, id="gemma3"),
        pytest.param("gemma4", GEMMA_4_EDGE, id="gemma4-edge"),
        pytest.param("gemma4", GEMMA_4_MIXTURE, id="gemma4-moe"),
    ],
)
def test_the_text_model_is_calibrated_and_runs_in_llama_cpp(tmp_path, family, text):
    model, ids = vision_source(source := tmp_path / "source", family, **WIDE | text)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0]
    floats = text_file(quantui.convert(source, tmp_path / "floats", format="gguf").output)
    tokens, theirs = in_llama_cpp(floats, tmp_path)
    assert tokens == ids
    assert error(theirs, expected) < 0.03  # It rounds the activations to bf16 too.

    options = {"gguf_type": "Q4_K_M", "method": "gptq", "samples": 4, "length": 128}
    result = quantui.quantize(source, tmp_path / "rounded", report=False, **options)
    assert result.size_bytes <= quantui.plan(source, **options).output_bytes
    assert not [warning for warning in result.warnings if "left out" in warning]
    ours = quantui.load(result.output, backend="torch").logits(ids)
    alone = quantui.load(shutil.copy(text_file(result.output), tmp_path), backend="torch")
    assert error(alone.logits(ids), ours) < 0.03
    assert error(in_llama_cpp(text_file(result.output), tmp_path)[1], ours) < 0.06
    assert error(ours, expected) < 0.4

    (tower,), picture = projectors_in(result.output), tmp_path / "picture.png"
    Image.new("RGB", (48, 48), "red").save(picture)
    command = [program("llama-mtmd-cli", "QUANTUI_TEST_LLAMA"), "-m", text_file(result.output), "--mmproj", tower]
    command += ["--image", picture, "-p", "a", "-n", "2", "-t", "1", "-c", "512", "--no-warmup", "--jinja"]
    command += ["--image-min-tokens", "1", "--image-max-tokens", "100", "-v"]
    log_of(command, reaching="image decoded")
