"""The mmproj file, beside that of llama.cpp's converter, and as llama.cpp runs it beside transformers."""

import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig

import quantui
from quantui.formats.gguf.projector import projector_of
from quantui.formats.gguf.projector_writer import write_projector
from quantui.formats.gguf.towers import TOWERS
from quantui.formats.reader import Checkpoint
from quantui.sources.source import inspect_source
from tests.formats.gguf_cases import gguf_file, log_of, metadata, program, update_json
from tests.formats.test_gguf_converter import convert
from tests.formats.vision_cases import COLOURS, VISION, save_vision_model

WIDTH = 64


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """For each family, its folder, its model and our file."""
    made = {}
    for family in VISION:
        folder = tmp_path_factory.mktemp(f"mmproj-{family}")
        model, output = save_vision_model(folder, family), tmp_path_factory.mktemp("out")
        checkpoint = Checkpoint.open(folder)
        projector, warnings = projector_of(checkpoint.source, "Tiny", WIDTH)
        assert not warnings
        write_projector(output, projector, {"general.name": "Tiny"}, checkpoint.tensor)
        assert 0 <= projector.nbytes - gguf_file(output).stat().st_size < 10_000
        made[family] = folder, model, gguf_file(output)
    return made


@pytest.mark.slow
def test_we_write_every_key_and_tensor_that_the_converter_does(towers):
    convert(folder for folder, _, _ in towers.values())
    for folder, _, file in towers.values():
        expected, keys = metadata(f"{folder}.gguf"), metadata(file)
        for key in expected.keys() - {"GGUF.kv_count", "general.name", "general.size_label", "general.finetune"}:
            assert keys.get(key) == expected[key] or key == "general.basename", key
        theirs, ours = (
            {each.name: each for each in gguf.GGUFReader(path).tensors} for path in (f"{folder}.gguf", file)
        )
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            assert ours[name].tensor_type == tensor.tensor_type, name
            np.testing.assert_array_equal(ours[name].data, tensor.data, name, strict=True)


def picture_as_input(family, pixels):
    """As each family's image processor gives a picture that needs no resizing. `pixels` is [side, side, 3]."""
    side, values = len(pixels) // 4, pixels / 255
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        return values.view(side, 4, side, 4, 3).transpose(1, 2).reshape(1, side**2, -1), places[None]
    values = ((values - torch.tensor(COLOURS["image_mean"])) / torch.tensor(COLOURS["image_std"])).permute(2, 0, 1)
    if family == "qwen3_5":
        patches = values.expand(2, -1, -1, -1).reshape(2, 3, side // 2, 2, 4, side // 2, 2, 4)
        return patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(side**2, -1), torch.tensor([[1, side, side]])
    return (values[None, None] if family == "idefics3" else values[None],)


@pytest.mark.parametrize(("family", "side"), [("idefics3", 32), ("gemma3", 32), ("qwen3_5", 48), ("gemma4", 48)])
def test_llama_cpp_sees_what_transformers_sees(towers, tiny_model, tmp_path, family, side):
    _, model, file = towers[family]
    reader = quantui.convert(tiny_model(hidden_size=WIDTH), tmp_path / "reader", format="gguf").output
    pixels = torch.randint(256, (side, side, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(pixels.byte().numpy()).save(tmp_path / "picture.png")
    command = [program("llama-mtmd-cli", "QUANTUI_TEST_LLAMA"), "-m", gguf_file(reader), "--mmproj", file, "-p", "a"]
    command += ["--image", tmp_path / "picture.png", "-n", "1", "-t", "1", "--no-warmup", "-fa", "off", "-v"]
    command += ["--image-min-tokens", "1", "--image-max-tokens", "100"]
    # The reader lacks Idefics3's marks, so llama.cpp fails once it has shown what the tower made.
    log = log_of(command, "Stats: mean=", check=False, MTMD_DEBUG_EMBEDDINGS="1")
    shown = re.search(r"first 16 values\):(.*?)Stats: mean=(\S+), std=(\S+), min=(\S+), max=(\S+),", log, re.DOTALL)
    assert shown, log[-3000:]
    first = re.findall(r"(?<![\d.])-?\d+\.\d{6}\b", shown[1])
    with torch.no_grad():
        seen = model.get_image_features(*picture_as_input(family, pixels)).pooler_output[0]
    if family == "gemma4":  # Build 9222 normalizes after the projection, where later ones do so before it.
        seen = torch.nn.functional.rms_norm(seen, [WIDTH])
    expected = [*seen[0, :16], *seen[0, -16:], seen.mean(), seen.std(correction=0), seen.min(), seen.max()]
    np.testing.assert_allclose([*map(float, [*first, *shown.groups()[1:]])], expected, atol=0.03 * seen.std())


@pytest.mark.parametrize("family", TOWERS)
def test_defaults_are_those_of_transformers(family):
    vision, defaults = AutoConfig.for_model(family, vision_config={}).vision_config, TOWERS[family].defaults
    assert {key: getattr(vision, key) for key in defaults} == defaults


@pytest.mark.parametrize(
    ("vision", "images", "reason"),
    [
        ({"hidden_act": "relu"}, {}, "its hidden_act is 'relu'"),
        ({"num_hidden_layers": 3}, {}, "the source lacks its encoder.layers.2"),
        ({"intermediate_size": 64}, {}, r"is \[48, 32\] but the config says \[64, 32\]"),
        ({}, {"image_std": [1, 0, 1]}, "malformed"),
        ({}, {"size": {"longest_edge": None}}, "malformed"),
    ],
)
def test_a_tower_that_would_run_wrongly_is_left_out(towers, tmp_path, vision, images, reason):
    folder = shutil.copytree(towers["idefics3"][0], tmp_path / "copy")
    update_json(
        folder / "config.json", vision_config=VISION["idefics3"]["vision_config"] | vision, audio_config={"a": 1}
    )
    update_json(folder / "preprocessor_config.json", **images)
    projector, warnings = projector_of(inspect_source(folder), "Tiny", WIDTH)
    assert projector is None
    assert re.search(f"vision tower is left out.*{reason}.*audio tower is left out", " ".join(warnings))
