"""Which settings a result keeps."""

import json

import pytest

from quantui.sources.lineage import lineage_of
from quantui.sources.local_names import without_local_names
from quantui.sources.side_files import copy_side_files
from quantui.sources.source import inspect_source

OF_THE_MODEL = {
    "eos_token": "</s>",
    "pad_token": {"content": "PAD"},
    "image_token": "<|reserved_special_token_100|>",
    "add_bos_token": True,
    "system_prompt": "/no_think",
    "chat_template": "{{ text }} /think a/b/c.txt",
    "paper": "https://example.org/a/b",
}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((f"{name}_token", "x") for name in ("push_to_hub", "huggingface", "hf_api", "wandb")),
        *((key, "x") for key in ("WANDB_API_KEY", "aws_secret_access_key", "secret_key", "wandb_key", "apiKey")),
        ("neptune_token", "a1" * 16),
        ("prompt_template", "/home/alice/clients/acme/t.jinja"),
        ("data", "s3://acme-private/train.jsonl"),
        ("tracking_uri", "https://alice:pw@mlflow.corp/x"),
        ("server", "https://alice:pw@mlflow.corp/x"),
        ("model", "$HOME/clients/acme"),
        ("OUTPUT_DIR", "acme-run"),
        ("credentials", {"user": "alice"}),
        ("mask_token", "hf_" + "a" * 34),
        ("prompts", {"first": "Use hf_" + "a" * 34}),
    ],
)
def test_a_private_setting_goes_and_the_models_own_stay(tmp_path, key, value):
    settings = OF_THE_MODEL | {key: value, "training": {key: value}}
    assert without_local_names(settings, tmp_path) == OF_THE_MODEL | {"training": {}}


def test_hub_names_stay_beside_folders_of_their_owners_and_what_goes_is_named(tmp_path):
    for name in ("microsoft/Phi-ft", "google", "acme/tower", "out"):
        (tmp_path / name).mkdir(parents=True)
    code = {"AutoConfig": "microsoft/Phi-3-mini--configuration_phi3.Phi3Config"}
    kept, config, warnings = {"auto_map": code, "mm_vision_tower": "google/siglip-x"}, tmp_path / "out/config.json", []
    config.write_text(json.dumps(kept | {"audio_tower": "acme/tower", "_name_or_path": "/home/alice"}))
    copy_side_files(tmp_path / "microsoft/Phi-ft", config.parent, warnings.append)
    assert json.loads(config.read_text()) == kept
    assert ["credential: audio_tower. " in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("base", "trained_from", "kept"),
    [
        ("clients/acme-merger", "clients/acme-merger", False),
        ("acme/merger", "/srv/acme/merger", False),
        ("acme/merger", "./acme/merger", False),
        ("maker/base", "maker/base", True),
        ("maker/base", "https://huggingface.co/maker/base", True),
    ],
)
def test_a_cards_base_is_kept_unless_it_shows_itself_a_folder(model_copy, base, trained_from, kept):
    folder = model_copy(config={"_name_or_path": trained_from})
    (folder / "README.md").write_text(f"---\nbase_model: {base}\n---\n")
    assert lineage_of(inspect_source(folder)).base_models == (base,) * kept
