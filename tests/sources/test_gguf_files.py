"""Naming one GGUF model among a folder's or a repo's files."""

import pytest

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_files import choose_tag, models_among
from quantui.sources.names import split_gguf_choice

NO_MODELS = ["mmproj-F16.gguf", "M.mmproj-Q8_0.gguf", "imatrix.gguf", "M-imatrix.gguf", "._M-Q2_K.gguf", "README.md"]
MODELS = {
    "Q2_K": ["M-1.5B-Q2_K.gguf"],
    "Q2_K_S": ["M-1.5B-Q2_K_S.gguf"],
    "Q4_K_M": ["M-1.5B.Q4_K_M.gguf"],
    "f16": ["M-1.5B-f16.gguf"],
    "BF16": [f"BF16/M-1.5B-BF16-0000{number}-of-00002.gguf" for number in (1, 2)],
    "5GB": ["M-5GB.gguf"],
    "1.5GB": ["M-1.5GB.gguf"],
    "imatrix": ["M-IQ3_M-imatrix.gguf"],
    "m_q5_0": ["m_q5_0.gguf"],
}


def test_each_model_has_a_tag_that_finds_it():
    found = models_among([*NO_MODELS, *(parts[-1] for parts in MODELS.values())])
    assert found == MODELS
    assert [choose_tag(found, tag.swapcase(), "here") for tag in MODELS] == list(MODELS)
    assert [choose_tag(found, tag, "here") for tag in (None, "IQ3_M", "Q5_0")] == ["Q4_K_M", "imatrix", "m_q5_0"]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (None, "holds 3 GGUF models. Choose one of Q2_K_S, A-Q8_0, B-Q8_0, as in here:Q2_K_S"),
        ("Q2_K", "has no GGUF models named 'Q2_K'. Choose one of Q2_K_S, A-Q8_0, B-Q8_0"),
        ("Q8_0", "has 2 GGUF models named 'Q8_0'. Choose one of A-Q8_0, B-Q8_0"),
    ],
)
def test_a_choice_that_is_not_clear_lists_the_choices(typed, message):
    with pytest.raises(QuantUIError, match=message):
        choose_tag(models_among(["A-Q8_0.gguf", "B-Q8_0.gguf", "A-Q2_K_S.gguf"]), typed, "here")


@pytest.mark.parametrize(
    ("typed", "rest", "choice"),
    [
        ("a/b:Q4_K_M", "a/b", "Q4_K_M"),
        (" hf.co/a/b:1.5GB@v2", "hf.co/a/b@v2", "1.5GB"),
        ("a/b/Q8_0/c.gguf", "a/b", "Q8_0/c.gguf"),
        ("hf://a/b/c.gguf", "hf://a/b", "c.gguf"),
        (
            "https://huggingface.co/a/b/resolve/v2/c%20d.gguf?download=true",
            "https://huggingface.co/a/b/resolve/v2",
            "c d.gguf",
        ),
        ("a/b.gguf", "a/b.gguf", None),
        ("hf.co/a/b.gguf", "hf.co/a/b.gguf", None),
        ("/a/b/c.gguf", "/a/b/c.gguf", None),
    ],
)
def test_a_hub_name_may_choose_a_file(typed, rest, choice):
    assert split_gguf_choice(typed) == (rest, choice)
