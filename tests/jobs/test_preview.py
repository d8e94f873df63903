from quantui.jobs.preview import preview
from quantui.methods.recipe import Recipe
from quantui.sources.hub import using_token


def test_the_preview_shows_the_models_own_template_with_the_visitors_token(hub, tiny_model, tmp_path, monkeypatch):
    hub.models["owner/tiny"], hub.private["owner/tiny"] = tiny_model(), "visitor"
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    (table := tmp_path / "rows.csv").write_text("id;instruction;output\n" + "1;Hello;Hi\n" * 2)
    with using_token("visitor"):
        seen = preview("owner/tiny", Recipe(calibration=(str(table),)))
    assert seen.samples == ["<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>\n" * 2]
    assert [use.rows for use in seen.used] == [2]
    assert "are not used: 'id'" in seen.warnings[0]
    assert "ran out" in seen.warnings[1]
    assert "model.safetensors" not in hub.downloads
