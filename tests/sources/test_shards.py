"""Sharded safetensors and PyTorch files, in a folder and on a stand-in for the Hub."""

import json
import os
import random
import shutil
import zipfile
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantui
from quantui.core.errors import QuantUIError
from quantui.core.tracker import QUANTIZING
from quantui.formats.reader import Checkpoint
from quantui.sources import hub as hub_client
from quantui.sources import transfer
from quantui.sources.dtypes import DTYPES
from quantui.sources.source import fetch, inspect_source
from tests.hub_stand_in import commit_of

LAYOUTS = {
    "safetensors": ("model", ".safetensors", save_file),
    "bin": ("pytorch_model", ".bin", torch.save),
    "old bin": ("pytorch_model", ".bin", lambda *args: torch.save(*args, _use_new_zipfile_serialization=False)),
}
NORM = "model.norm.weight"


def reshard(original, folder, layout, count=1, tensors=None):
    """Returns the weight files."""
    stem, suffix, save = LAYOUTS[layout]
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = tensors or {name: each.clone() for name, each in load_file(original / "model.safetensors").items()}
    files = (
        [f"{stem}-{number + 1:05}-of-{count:05}{suffix}" for number in range(count)] if count > 1 else [stem + suffix]
    )
    index = {name: files[number % count] for number, name in enumerate(tensors)}
    for file in files:
        save(OrderedDict((name, tensors[name]) for name in tensors if index[name] == file), folder / file)
    if count > 1:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": index}))
    return [folder / file for file in files]


def random_tensors(rng, as_views):
    tensors = {}
    for number in range(12):
        dtype = DTYPES[rng.choice(["BF16", "F16", "F32", "F64", "I8", "U8", "I32", "I64"])]
        shape = [rng.randrange(7) for _ in range(rng.randrange(4))]
        values = torch.randint(100, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))).to(dtype)
        tensors[f"层.{number}"] = values.transpose(0, -1)[1:] if as_views and shape else values
    return tensors


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_the_libraries_write_reads_back(tiny_model, tmp_path, layout, seed):
    rng = random.Random(seed)
    tensors = random_tensors(rng, as_views=layout != "safetensors")
    reshard(tiny_model(), tmp_path / "m", layout, rng.randint(1, 3), tensors)
    checkpoint = Checkpoint.open(tmp_path / "m")
    assert checkpoint.tensors.keys() == tensors.keys()
    for name, tensor in tensors.items():
        torch.testing.assert_close(checkpoint.tensor(name), tensor, atol=0, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_cut_anywhere_is_named(tiny_model, tmp_path, layout):
    file = reshard(tiny_model(), tmp_path / "m", layout, 2)[1]
    size, rng = file.stat().st_size, random.Random(0)
    for length in sorted({size - 1, 0, *rng.sample(range(size), 20), *rng.sample(range(2000), 20)}, reverse=True):
        os.truncate(file, length)
        with pytest.raises(QuantUIError, match=f"{file.name} is damaged or cut short") as caught:
            inspect_source(file.parent)
        assert layout == "bin" or length < 5000 or ".weight" in str(caught.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_result_from_the_hub(hub, tiny_model, tiny_quantized, tmp_path, layout):
    files = reshard(tiny_model(), tmp_path / "m", layout, 3)
    hub.models["owner/tiny"] = tmp_path / "m"
    result = quantui.quantize("owner/tiny", tmp_path / "out", method="rtn", group_size=32, report=False)
    found, wanted = (load_file(folder / "model.safetensors") for folder in (result.output, tiny_quantized()))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert not any((result.output / file.name).exists() for file in files)


def test_a_tied_head_is_not_saved_twice(tiny_model, tmp_path):
    original = tiny_model(tie_word_embeddings=True)
    tensors = {name: each.clone() for name, each in load_file(original / "model.safetensors").items()}
    reshard(original, tmp_path / "m", "bin", 1, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert quantui.plan(tmp_path / "m").output_bytes == quantui.plan(original).output_bytes


@pytest.mark.parametrize("layout", ["bin", "old bin"])
def test_a_pickle_is_never_run(tiny_model, tmp_path, layout):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (file,) = reshard(tiny_model(), tmp_path / "m", layout)
    checkpoint = Checkpoint.open(file.parent)
    LAYOUTS[layout][2]({NORM: MakesAFolder()}, file)
    with pytest.raises(QuantUIError, match="could run code"):
        inspect_source(file.parent)
    with pytest.raises(QuantUIError, match="cannot be read"):  # It was swapped after the check.
        checkpoint.tensor(NORM)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (b"})" + b"\x85" * 200_000 + b"Ns.", "a key that is not text"),
        (b"ccollections\nOrderedDict\n)" + b"\x85" * 200_000 + b"N\x86\x85\x85R.", "a key that is not text"),
        (b"\x8f.", "instruction EMPTY_SET"),
        (b"Nr\xff\xff\xff\x7f.", "not a state dict"),
    ],
)
def test_a_pickle_that_would_crash_the_usual_unpickler_is_refused(tiny_model, tmp_path, program, message):
    (file,) = reshard(tiny_model(), tmp_path / "m", "bin")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + program)
    with pytest.raises(QuantUIError, match=message):
        inspect_source(file.parent)


def test_a_nan_in_a_bin_file_is_named_before_any_block(tiny_model, tmp_path):
    tensors = {name: each.clone() for name, each in load_file(tiny_model() / "model.safetensors").items()}
    tensors[NORM][5] = torch.nan
    reshard(tiny_model(), tmp_path / "m", "bin", 1, tensors)
    stages = set()
    with pytest.raises(QuantUIError, match=f"{NORM} holds NaN"):
        quantui.quantize(tmp_path / "m", tmp_path / "out", method="rtn", on_progress=lambda now: stages.add(now.stage))
    assert QUANTIZING not in stages


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_missing_shard_or_tensor_is_named(hub, tiny_model, tmp_path, on_hub):
    first, second, _ = reshard(tiny_model(), tmp_path / "m", "safetensors", 3)
    hub.models["owner/tiny"] = tmp_path / "m"
    name = "owner/tiny" if on_hub else tmp_path / "m"
    shutil.copy(first, second)
    with pytest.raises(QuantUIError, match="lacks the tensor model"):
        quantui.plan(name)
    second.unlink()
    with pytest.raises(QuantUIError, match=f"lacks {second.name} of its 3 weight files"):
        inspect_source(name)


def test_71_shards_are_planned_from_one_request_each(hub, tiny_model, tmp_path):
    original = tiny_model(num_hidden_layers=8)
    files = reshard(original, tmp_path / "m", "safetensors", 71)
    hub.models["owner/many"], asked = tmp_path / "m", []
    hub.on_request = lambda request: asked.append(request.path.rpartition("/")[2])
    assert quantui.plan("owner/many").output_bytes == quantui.plan(original).output_bytes
    assert sorted(name for name in asked if name.endswith(".safetensors")) == [file.name for file in files]


@pytest.mark.parametrize("layout", ["safetensors", "bin"])
def test_a_header_is_read_without_the_weights(hub, tiny_model, tmp_path, layout):
    (file,) = reshard(tiny_model(), tmp_path / "m", layout, 1, {"large": torch.zeros(4_000_000)})
    hub.models["owner/large"] = file.parent
    assert inspect_source("owner/large").weight_bytes == 16_000_000
    assert hub.sent[file.name] < 1_000_000


def test_a_revision_and_a_token_reach_every_request(hub, tiny_model):
    hub.models["owner/tiny"], hub.private["owner/tiny"] = tiny_model(), "secret"
    hub.revisions["owner/tiny"] = {"refs/pr/1": tiny_model("qwen2")}
    with hub_client.using_token(" secret\n"):
        for typed in (("owner/tiny", "refs/pr/1"), ("owner/tiny@refs/pr/1",), ("hf.co/owner/tiny/tree/refs%2Fpr%2F1",)):
            source = inspect_source(*typed)
            assert (source.revision, source.config["model_type"]) == (commit_of("refs/pr/1"), "qwen2")
        weights = (fetch(source) / "model.safetensors").read_bytes()
    assert weights == (tiny_model("qwen2") / "model.safetensors").read_bytes()
    assert set(hub.tokens_seen) == {"secret"}
    with hub_client.using_token(""), pytest.raises(QuantUIError, match="if the model is private"):
        inspect_source("owner/tiny", source.revision)  # It is in the cache, but not for this visitor.


@pytest.fixture
def interrupted(hub, tiny_model, monkeypatch):
    """A source whose download ended when the connection was lost, and the bytes that it should have."""
    monkeypatch.setattr(transfer, "_PAUSES_SECONDS", (0,))
    hub.models["owner/tiny"] = tiny_model()
    source = inspect_source("owner/tiny")
    hub.allowances["model.safetensors"] = iter([100_000, 200_000, 0, 0])
    with pytest.raises(QuantUIError, match="keeps what has arrived"):
        fetch(source)
    hub.allowances.clear()
    hub.sent.clear()
    return source, (tiny_model() / "model.safetensors").read_bytes()


def test_a_download_goes_on_where_it_stopped(hub, interrupted):
    (source, content), steps = interrupted, []
    folder = fetch(source, lambda done, total: steps.append((done, total)))
    assert (folder / "model.safetensors").read_bytes() == content
    assert hub.sent["model.safetensors"] == len(content) - 300_000
    assert steps[-1] == (source.weight_bytes - 300_000,) * 2


def test_a_damaged_download_is_never_kept(interrupted):
    source, content = interrupted
    hub_client.HubFile(source.name, source.folder, "model.safetensors").partial.write_bytes(bytes(300_000))
    with pytest.raises(QuantUIError, match="arrived damaged"):
        fetch(source)
    assert (fetch(source) / "model.safetensors").read_bytes() == content
