from quantui.checkpoint.hub import using_token
from quantui.jobs.preview import preview
from quantui.recipe import Recipe


def test_the_preview_shows_the_models_own_template_with_the_visitors_token(hub, tiny_model, tmp_path, monkeypatch):
    hub.models["owner/tiny"], hub.private["owner/tiny"] = tiny_model(), "visitor"
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    (table := tmp_path / "rows.csv").write_text("instruction;output\nHello;Hi\n")
    with using_token("visitor"):
        seen = preview("owner/tiny", Recipe(calibration=(str(table),)))
    assert seen.samples == ["<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>\n"]
    assert [use.rows for use in seen.used] == [1]
    assert "ran out" in seen.warnings[0]
    assert "model.safetensors" not in hub.downloads
