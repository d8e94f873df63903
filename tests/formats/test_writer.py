import json

import pytest
import torch
from safetensors.torch import load_file

from quantui.core.errors import QuantUIError
from quantui.formats.writer import ShardWriter, require_finite


@pytest.mark.parametrize(("shard_bytes", "shards"), [(10**9, 1), (1500, 3), (1, 6)])
def test_parts_join_into_shards_that_safetensors_reads(tmp_path, shard_bytes, shards):
    writer, written = ShardWriter(tmp_path, shard_bytes), {}
    for number in range(6):
        part = {
            f"{number}.odd": torch.randn(3).bfloat16(),
            f"{number}.shape": torch.tensor([number, 2]),
            f"{number}.wide": torch.randn(10, 10).T,
        }
        writer.add(part)
        written |= part
    writer.finish()

    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert len(files) == shards
    torch.testing.assert_close({name: file[name] for file in files.values() for name in file}, written, rtol=0, atol=0)
    others = [path for path in tmp_path.iterdir() if path.name not in files]
    if shards == 1:
        assert not others
    else:
        (index,) = others
        assert json.loads(index.read_text())["weight_map"] == {name: file for file in files for name in files[file]}


@pytest.mark.parametrize(
    ("room", "length", "commits", "in_place"),
    [(800, 8, False, True), (80, 8, False, False), (800, 3, False, False), (800, 8, True, False)],
    ids=["fits", "too little room", "unaligned", "resumed"],
)
def test_a_result_is_written_once_where_it_can_be(tmp_path, room, length, commits, in_place):
    tensors = {"first": torch.randn(length).half(), "second": torch.randn(600, 500), "third": torch.arange(5)}
    writer = ShardWriter(tmp_path, header_room=room)
    writer.add({"dropped": torch.ones(8)})
    writer.rewind([])
    for name in ("first", "second"):
        writer.add({name: tensors[name]})
    if commits:
        state, writer = writer.commit(), ShardWriter(tmp_path, header_room=room)
        writer.rewind(state)
    writer.add({"third": tensors["third"]})
    places = writer.finish()
    (file,) = tmp_path.iterdir()
    torch.testing.assert_close(load_file(file), tensors, rtol=0, atol=0)
    assert all(info.offset % 8 == 0 for info in places.values())
    assert (places["first"].offset == room) == in_place


@pytest.mark.parametrize("commits", [False, True])
def test_what_is_written_once_is_read_back_too(tmp_path, commits):
    writer = ShardWriter(tmp_path, header_room=800)
    writer.add({"norm": torch.ones(8)})
    (draft,) = tmp_path.glob("parts/*")
    draft.write_bytes(draft.read_bytes()[:-1] + b"\0")
    with pytest.raises(QuantUIError, match="does not read back"):
        (writer.commit if commits else writer.finish)()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nothing_non_finite_is_saved(tmp_path, value):
    with pytest.raises(QuantUIError, match="norm holds NaN or infinite"):
        ShardWriter(tmp_path).add({"norm": torch.tensor([1.0, value, 2.0], dtype=torch.bfloat16)})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_floats_of_one_byte_are_checked_too(dtype):
    require_finite("scales", torch.tensor([1.0, 256.0]).to(dtype))
    with pytest.raises(QuantUIError, match="scales holds NaN"):
        require_finite("scales", torch.tensor([1.0, torch.nan]).to(dtype))
