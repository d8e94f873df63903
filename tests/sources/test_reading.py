"""Checkpoints as other tools write them."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantui
from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.formats.reader import Checkpoint
from tests.formats.by_hand import random_linear, save_dense, save_encoded, save_fp8, save_random

TOKENS = torch.randint(259, (48,), generator=torch.Generator().manual_seed(0))
DOWN = "model.layers.1.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


def assert_holds(folder, weights):
    checkpoint = Checkpoint.open(folder)
    assert weights
    for module, weight in weights.items():
        assert torch.equal(checkpoint.dense(module), weight), module


def scheme_of(folder, module=DOWN):
    return getattr(Checkpoint.open(folder).linear(module), "scheme", None)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_gptqmodels_zero_points_borrow_within_a_word(tiny_model, tmp_path, bits, ones):
    def encode(_, weight):
        tensors, values = random_linear(weight.shape, "gptq_v2", bits)
        return tensors | {"qzeros": tensors["qzeros"] - ones}, values

    settings = GPTQ | {"bits": bits, "sym": False, "meta": {"quantizer": ["gptqmodel:7.6.0"]}}
    assert_holds(tmp_path / "m", save_encoded(tiny_model(), tmp_path / "m", settings, encode))


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_of_every_width(tiny_model, tmp_path, bits, symmetric, layout):
    settings = GPTQ | {"bits": bits, "sym": symmetric, "checkpoint_format": layout}
    weights = save_random(tiny_model(), tmp_path / "m", settings, layout, bits=bits, symmetric=symmetric)
    assert_holds(tmp_path / "m", weights)
    assert scheme_of(tmp_path / "m") == IntScheme(bits, 32, symmetric)


@pytest.mark.parametrize(
    ("settings", "layout", "options", "held_as"),
    [
        (GPTQ, "gptq", {"group_size": -1}, 64),
        (GPTQ, "gptq", {"group_size": 128}, 64),
        (GPTQ, "gptq", {"group_size": 16}, None),
        (GPTQ | {"desc_act": True}, "gptq", {"group_size": 32, "order": "groups"}, 32),
        (GPTQ | {"desc_act": True}, "gptq", {"group_size": 32, "order": "columns"}, None),
        (GPTQ | {"format": "gptq_v2"}, "gptq_v2", {"group_size": 64}, 64),
        (AWQ, "gemm", {"group_size": 32}, 32),
        (AWQ, "gemm", {"group_size": -1}, 64),
        (AUTO_ROUND, "gptq", {"group_size": 128, "g_idx": False}, 64),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "gptq_v2", {"group_size": 32, "g_idx": False}, 32),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "gemm", {"group_size": 64}, 64),
    ],
)
def test_groups_stay_packed_wherever_that_is_exact(tiny_model, tmp_path, settings, layout, options, held_as):
    source, settings = tiny_model(intermediate_size=192), settings | {"group_size": options["group_size"]}
    assert_holds(tmp_path / "m", save_random(source, tmp_path / "m", settings, layout, **options))
    assert scheme_of(tmp_path / "m") == (held_as and IntScheme(4, held_as, symmetric=False))


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"dynamic": {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}},
        AUTO_ROUND | {"extra_config": {"o_proj": {"bits": 16}, "down_proj": {"bits": 8, "group_size": 64}}},
    ],
    ids=["dynamic", "extra_config"],
)
def test_layers_with_settings_of_their_own(tiny_model, tmp_path, settings):
    def encode(module, weight):
        own = {"bits": 8, "group_size": 64} if "down" in module else {}
        return "o_proj" not in module and random_linear(weight.shape, "gptq", symmetric=True, g_idx=False, **own)

    assert_holds(tmp_path / "m", save_encoded(tiny_model(), tmp_path / "m", settings, encode))
    found = [scheme_of(tmp_path / "m", f"model.layers.0.{name}_proj") for name in ("mlp.up", "mlp.down", "self_attn.o")]
    assert found == [IntScheme(4, 32), IntScheme(8, 64), None]


def compressed(weights, format="pack-quantized"):
    groups = {"group_0": {"targets": ["re:.*_proj$"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("bits", "size", "symmetric", "kind", "scheme"),
    [
        (4, None, True, "packed", IntScheme(4, 128)),
        (4, 16, False, "packed", None),
        (7, 32, False, "packed", None),
        (4, 32, True, "ordered", None),
        (8, None, False, "plain", IntScheme(8, 128, symmetric=False)),
    ],
)
def test_compressed_tensors_that_we_do_not_write(tiny_model, tmp_path, bits, size, symmetric, kind, scheme):
    def encode(module, weight):
        (rows, columns), half = weight.shape, 2 ** (bits - 1)
        groups = (torch.randperm(columns) if kind == "ordered" else torch.arange(columns)) // (size or columns)
        codes, scales = torch.randint(-half, half, weight.shape).char(), torch.rand(rows, int(groups.max()) + 1)
        zeros = torch.randint(-half, half, scales.shape).char() * (not symmetric)
        parts = {"weight": codes, "weight_zero_point": zeros, "input_scale": torch.ones(1)}
        if kind != "plain":
            parts = {"weight_packed": pack_to_int32(codes, bits), "weight_shape": torch.tensor(weight.shape)}
            parts |= {} if symmetric else {"weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0)}
            parts |= {"weight_g_idx": groups.int()} if kind == "ordered" else {}
        return parts | {"weight_scale": scales}, (codes.float() - zeros[:, groups]) * scales[:, groups]

    weights = {"num_bits": bits, "group_size": size, "symmetric": symmetric, "type": "int"}
    settings = compressed(weights, "int-quantized" if kind == "plain" else "pack-quantized")
    assert_holds(tmp_path / "m", save_encoded(tiny_model(), tmp_path / "m", settings, encode))
    assert scheme_of(tmp_path / "m") == scheme


def test_fp8_by_blocks_and_by_rows(tiny_model, tmp_path):
    assert_holds(tmp_path / "blocks", save_fp8(tiny_model(), tmp_path / "blocks"))

    def encode(module, weight):
        scales = weight.abs().amax(1, keepdim=True).float() / 400
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    settings = compressed({"num_bits": 8, "type": "float", "strategy": "channel"}, "float-quantized")
    assert_holds(tmp_path / "rows", save_encoded(tiny_model(), tmp_path / "rows", settings, encode))


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "overrides", "settings", "layout", "options"),
    [
        ("qwen2", {}, AWQ, "gemm", {}),
        ("llama", {}, GPTQ, "gptq", {"order": "columns"}),
        ("qwen3_moe", EXPERTS, AUTO_ROUND, "gptq", {"symmetric": True, "g_idx": False}),
        ("mixtral", {"num_local_experts": 2}, AWQ, "gemm", {}),
    ],
)
def test_chat_eval_and_convert_take_them(tiny_model, tmp_path, family, overrides, settings, layout, options):
    source, folder = tiny_model(family, **overrides), tmp_path / "m"
    weights = save_random(source, folder, settings, layout, **options)
    dense = AutoModelForCausalLM.from_pretrained(save_dense(source, tmp_path / "dense", weights), dtype=torch.float32)
    expected = dense(TOKENS[None]).logits[0].detach()
    for backend, tolerance in (("torch", 2e-3), ("auto", 0.1)):
        found = quantui.load(folder, backend=backend).logits(TOKENS.tolist())
        assert (found - expected).norm() < tolerance * expected.norm()
    if not overrides:
        assert quantui.evaluate(folder, tmp_path / "dense", windows=1, length=32).kl < 1e-6
    output = quantui.convert(folder, tmp_path / "out", format="float" if "order" in options else "compressed-tensors")
    assert_holds(output.output, weights)
    if "symmetric" in options:
        converted = AutoModelForCausalLM.from_pretrained(output.output, dtype=torch.float32)
        # transformers dequantizes experts in the type of their scales, which is fp16 here.
        torch.testing.assert_close(converted(TOKENS[None]).logits[0], expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, r"cannot be read \(bitsandbytes\)"),
        (AWQ | {"version": "gemv"}, r"cannot be read \(awq, gemv\)"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq, marlin"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        (AUTO_ROUND | {"rotation_config": {"algorithm": "hadamard"}}, "rotation_config"),
        (GPTQ | {"rotation": "hadamard"}, "gptq, rotation"),
        (GPTQ | {"checkpoint_format": "gptq_p"}, "gptq_p"),
        ("gptq", "not a JSON object"),
        (None, "has no quantization_config"),
        (GPTQ | {"bits": 8}, "not stored as its config says"),
        (GPTQ | {"group_size": 64}, "not stored as its config says"),
        (AWQ, "not stored as its config says"),
        (compressed({"num_bits": 4, "type": "float"}), "scheme that cannot be read"),
        (compressed({}) | {"config_groups": {"a": {"targets": ["re:("]}}}, "The pattern .* cannot be used"),
    ],
)
def test_a_label_that_does_not_match_the_bytes_is_refused(tiny_model, tmp_path, settings, message):
    save_random(tiny_model(), tmp_path / "m", settings, "gptq", g_idx=False)
    with pytest.raises(QuantUIError, match=message):
        quantui.load(tmp_path / "m")


def test_a_group_index_out_of_range_is_refused(tiny_model, tmp_path):
    def encode(module, weight):
        parts, _ = random_linear(weight.shape, "gptq")
        return parts | {"g_idx": parts["g_idx"] + 1}, None

    save_encoded(tiny_model(), tmp_path / "m", GPTQ, encode)
    with pytest.raises(QuantUIError, match="not stored as its config says"):
        quantui.load(tmp_path / "m")


@pytest.mark.parametrize("rows", [torch.tensor([[3, 258], [0, 3]]), slice(5, 9)], ids=["indices", "slice"])
def test_rows_of_an_unaligned_table_are_read_without_copying_the_rest(model_copy, monkeypatch, rows):
    file = model_copy() / "model.safetensors"
    table, data = load_file(file)["model.embed_tokens.weight"].clone(), file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    file.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    checkpoint, copied, clone = Checkpoint.open(file.parent), [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copied.append(tensor.nbytes) or clone(tensor))
    assert torch.equal(checkpoint.rows("model.embed_tokens", rows), table[rows].float())
    assert sum(copied) <= table[rows].nbytes
    assert torch.equal(checkpoint.tensor("model.embed_tokens.weight"), table)
    assert max(copied) == table.nbytes
