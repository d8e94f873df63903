"""Adapters that peft wrote, against peft's own logits."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.cli.main import main
from quantui.core.errors import QuantUIError
from quantui.distributed.sources import SourceRef
from quantui.formats.reader import Checkpoint
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.preflight import admit_source, submit
from quantui.methods.recipe import Recipe
from quantui.models.streamed import StreamedModel
from quantui.planning.job_spec import JobSpec
from quantui.results.record import read_record
from quantui.sources.source import inspect_source

TOKENS = torch.randint(259, (1, 24), generator=torch.Generator().manual_seed(0))
TABLES = ["embed_tokens", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@torch.no_grad()
def train(base, folder, added_tokens=0, safe=True, **settings):
    """Saves an adapter whose every parameter has moved, and returns the logits that peft gives with it."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if added_tokens:
            tokenizer = AutoTokenizer.from_pretrained(base)
            tokenizer.add_tokens([f"<new{number}>" for number in range(added_tokens)])
            tokenizer.save_pretrained(folder)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe)
    return model(TOKENS).logits


def amend(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", False, {"safe": False}),
        ("llama", False, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20}}),
        ("llama", False, {"use_dora": True}),
        ("qwen2", False, {"bias": "all"}),
        ("llama", False, {"added_tokens": 5, "modules_to_save": TABLES}),
        ("llama", False, {"target_modules": TABLES}),
        ("llama", True, {"added_tokens": 5}),
        ("llama", True, {"modules_to_save": TABLES}),
        ("llama", True, {"modules_to_save": TABLES[:1]}),
        ("llama", True, {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
        ("llama", True, {"target_modules": TABLES[1:]}),
        ("llama", True, {"target_modules": TABLES[:1]}),
        ("llama", True, {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
        ("gpt2", True, {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_merged_model_gives_pefts_logits(tiny_model, tmp_path, family, tied, settings):
    wanted = train(tiny_model(family, dtype=torch.float32, tie_word_embeddings=tied), tmp_path / "lora", **settings)
    merged = Checkpoint.open(tmp_path / "lora")
    merged.model_config().save_pretrained(tmp_path / "merged")
    tensors = {name: merged.tensor(name).clone() for name in merged.float_names()}
    save_file(tensors, tmp_path / "merged" / "model.safetensors", {"format": "pt"})
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(TOKENS).logits
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)
    assert len(merged.tokenizer()) == wanted.shape[-1]


@torch.no_grad()
def test_a_merge_is_not_rounded_to_bf16_before_it_is_quantized(tiny_model, tmp_path):
    wanted = train(tiny_model(), tmp_path)[0]
    model = StreamedModel(Checkpoint.open(tmp_path), torch.device("cpu"))
    hidden = model.embed(TOKENS)
    for block in range(model.spec.blocks):
        for number in model.sublayers(block):
            hidden = model.load(block, number)(hidden)
    torch.testing.assert_close(model.logits(model.head_input(hidden)[0]), wanted, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, train(tiny_model(), folder, added_tokens=5, modules_to_save=TABLES)[0]


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "lora")


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_is_quantized_and_chatted_with(hub, tiny_model, trained, adapter, tmp_path, on_hub):
    if on_hub:
        hub.models = {"owner/base": tiny_model(), "owner/lora": adapter}
        amend(adapter, base_model_name_or_path="owner/base")
    name = "owner/lora" if on_hub else adapter
    assert any("is merged into" in note for note in quantui.plan(name).notes)
    result = quantui.quantize(name, tmp_path / "out", bits=8, samples=2, length=64, report=False)
    for model in (result.output, name):
        found = quantui.load(model, backend="torch").logits(TOKENS[0].tolist())
        assert (found - trained[1]).norm() < 0.05 * trained[1].norm()
    assert len(AutoTokenizer.from_pretrained(result.output)) == 264
    assert not list(result.output.glob("adapter*"))


def test_a_change_to_either_model_changes_the_fingerprint(model_copy, adapter):
    base = model_copy()
    amend(adapter, base_model_name_or_path=f"../{base.name}")
    seen = {inspect_source(adapter).fingerprint()}
    for change in (lambda: amend(adapter, lora_alpha=7), (base / "model.safetensors").touch):
        change()
        seen.add(inspect_source(adapter).fingerprint())
    assert len(seen) == 3


def test_an_adapter_on_the_hub_cannot_name_a_folder_here(hub, adapter):
    hub.models["owner/lora"] = adapter
    with pytest.raises(QuantUIError, match="is not a Hub name"):
        inspect_source("owner/lora")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3', which cannot be merged"),
        ({"init_lora_weights": "pissa"}, "'pissa', which cannot be merged"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"task_type": "SEQ_CLS"}, "Choose one for CAUSAL_LM"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "with --base"),
        ({"lora_alpha": "six"}, "is not a usable number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 1}}, "too long"),
        ({"use_dora": True}, "does not agree with use_dora"),
    ],
)
def test_what_cannot_be_merged_is_refused(adapter, settings, message):
    amend(adapter, **settings)
    with pytest.raises(QuantUIError, match=message):
        inspect_source(adapter)


def test_another_base_is_refused(tiny_model, adapter):
    amend(adapter, base_model_name_or_path=str(tiny_model(intermediate_size=320)))
    with pytest.raises(QuantUIError, match=r"does not fit its base model: model.layers.0.mlp.\w+ is"):
        inspect_source(adapter)


@pytest.fixture
def orphan(adapter):
    amend(adapter, base_model_name_or_path="/home/trainer/runs/base")
    return adapter


def texts_of(folder):
    return "".join(path.read_text() for path in folder.iterdir() if path.suffix in (".json", ".md"))


@torch.no_grad()
def test_a_given_base_takes_the_place_of_one_that_has_moved(model_copy, orphan, tmp_path):
    base, output = model_copy(), tmp_path / "out"
    whole = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    whole.resize_token_embeddings(264, mean_resizing=False)
    wanted = peft.PeftModel.from_pretrained(whole, orphan).merge_and_unload()(TOKENS).logits[0]

    assert main(["quantize", str(orphan), "-o", str(output), "--base", str(base), "--method=rtn", "--bits=8"]) == 0
    found = quantui.load(output, backend="torch").logits(TOKENS[0].tolist())
    assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert not any(path in texts_of(output) for path in (str(base), str(orphan), "trainer"))
    source = inspect_source(orphan, base=base)
    assert SourceRef.of(source).find().fingerprint() == source.fingerprint()


def test_a_result_finds_its_originals_base_again(model_copy, orphan, tmp_path):
    base, output = model_copy(), tmp_path / "out"
    quantui.quantize(orphan, output, base=base, method="rtn", report=False)
    score = partial(quantui.evaluate, output, windows=1, length=32)
    first = score()
    orphan = orphan.rename(tmp_path / "moved lora")
    assert score(orphan) == first
    moved = base.rename(tmp_path / "moved base")
    with pytest.raises(QuantUIError, match=r"no longer at .* with --base"):
        score(orphan)
    assert score(orphan, base=moved) == first


@pytest.mark.parametrize("base_on_hub", [False, True])
def test_a_result_names_a_base_only_if_it_is_on_the_hub(hub, tiny_model, orphan, tmp_path, base_on_hub):
    hub.models = {"owner/renamed": tiny_model(), "owner/lora": orphan}
    base, output = "owner/renamed" if base_on_hub else tiny_model(), tmp_path / "out"
    quantui.quantize("owner/lora", output, base=base, method="rtn", report=False)
    pinned = f"hf.co/owner/renamed/tree/{inspect_source('owner/renamed').revision}"
    assert json.loads((output / "quantui.json").read_text())["base"] == (pinned if base_on_hub else None)
    assert read_record(output).base == (pinned if base_on_hub else str(base))
    assert read_record(output).lineage.base_models == ("owner/renamed",) * base_on_hub + ("owner/lora",)
    assert str(tiny_model()) not in texts_of(output)


def test_a_wrong_base_is_refused(tiny_model, orphan, tmp_path):
    amend(orphan, target_modules=["q_proj", "v_proj"])  # Without block numbers, they mean every block.
    for model, base, message in (
        (orphan, tiny_model(intermediate_size=320), "does not fit its base model"),
        (orphan, tiny_model(num_hidden_layers=3), "trained on a model without model.layers.2"),
        (orphan, tmp_path / "nowhere", "base model that was given .* neither a folder nor a Hub name"),
        (orphan, orphan, "cannot be a base"),
        (tiny_model(), tiny_model(), "only a LoRA adapter takes a base. Leave out --base"),
    ):
        with pytest.raises(QuantUIError, match=message):
            quantui.plan(model, base=base)


def test_a_public_app_holds_a_base_to_its_rules(hub, tiny_model, orphan, tmp_path, monkeypatch):
    hub.models = {"owner/base": tiny_model(), "owner/lora": orphan}
    job = submit(JobSpec("owner/lora", Recipe(method="rtn"), base="owner/base"), Caller("visitor", limits=Limits()))
    assert job.spec.base.startswith("hf.co/owner/base/tree/")
    assert admit_source("owner/lora", Limits(), base=job.spec.base).base.name == "owner/base"
    with pytest.raises(QuantUIError, match="takes models of up to"):
        admit_source("owner/lora", Limits(model_bytes=1000), base="owner/base")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), tmp_path / "beside" / "app")
    for base in (str(tiny_model()), "beside/app"):
        with pytest.raises(QuantUIError, match="only models from the Hub"):
            admit_source("owner/lora", Limits(), base=base)
