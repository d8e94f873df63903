"""The options that say how large a result is, as the command line and Python take them."""

import shlex

import pytest

from quantui.api import job_spec
from quantui.cli.arguments import build_parser
from quantui.core.errors import QuantUIError
from quantui.planning.command import quantize_command
from quantui.planning.sizes import size_of


def from_words(words):
    options = vars(build_parser().parse_args(words))
    return job_spec(**{name: value for name, value in options.items() if name not in ("command", "json", "output")})


def from_flags(flags):
    return from_words(["plan", "a/b", *shlex.split(flags)])


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--gguf-type q4_k_m", ["Q4_K_M"]),
        ("--gguf-type Q4_K,iq4-xs --gguf-type 'q2k, Q4_K_M,' --format GGUF", ["Q4_K_M", "IQ4_XS", "Q2_K"]),
        ("--format gguf --target-size 250MB,236985601B --target-size 1GiB", [250_000_000, 236_985_601, 2**30]),
        ("--target-size 250MB --gguf-type Q6_K", ["Q6_K", 250_000_000]),
    ],
)
def test_sizes_are_taken_as_typed_and_shown_as_the_same_job(flags, sizes):
    spec = from_flags(f"{flags} --method rtn")
    assert [size_of(recipe) for recipe in spec.recipes] == sizes
    assert all(recipe.format == "gguf" and recipe.calibrates for recipe in spec.recipes)
    assert from_words(shlex.split(quantize_command("a/b", "out", spec.recipe, spec.more_sizes))[1:]) == spec


def test_python_takes_lists():
    spec = job_spec("a/b", gguf_type=["q4_k_m", "Q8_0"], target_size=(250_000_000, "1GB"))
    assert spec == from_flags("--gguf-type Q4_K_M,Q8_0 --target-size 250MB,1GB")
    assert job_spec("a/b", gguf_type=None, target_size=None) == job_spec("a/b")
    with pytest.raises(QuantUIError, match="gguf_type is empty"):
        job_spec("a/b", gguf_type=[])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gguf-type Q4_K_M --bits 4", "one or the other"),
        ("--gguf-type Q4_K_M --group-size 64", "Leave out the group-size"),
        ("--format gguf --target-size 1GB --asymmetric", "Leave out the asymmetric"),
        ("--gguf-type Q4_K_M --format awq", "the awq format cannot hold"),
        ("--gguf-type Q4_K_L", "nearest: .*Q4_K_M"),
        ("--gguf-type Q4_K_M,iq3", "nearest: IQ3_XXS, IQ3_XS, IQ3_S, IQ3_M"),
        ("--gguf-type ''", "Choose from IQ2_XXS"),
        ("--gguf-type iq1_s", "Choose IQ2_XXS"),
        ("--gguf-type TQ2_0", "ternary"),
        ("--gguf-type bf16", "Choose Q8_0"),
        ("--target-size 1GB,2GB", "Choose the gguf format"),
    ],
)
def test_options_that_cannot_be_met_are_refused(flags, message):
    with pytest.raises(QuantUIError, match=message):
        from_flags(flags)
