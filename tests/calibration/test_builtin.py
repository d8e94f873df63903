import hashlib
import re
from collections import Counter

import pytest
import torch

from quantui.calibration.builtin import builtin_documents
from quantui.calibration.encoder import Encoder
from quantui.calibration.notes import Notes
from quantui.calibration.text import held_out_text
from quantui.calibration.windows import calibration_windows
from tests.tiny_models import byte_tokenizer


@pytest.fixture(scope="module")
def texts():
    """Each document's own words, without a chat template's."""
    return [
        document if isinstance(document, str) else "\n".join(turn["content"] for turn in document.messages)
        for documents in builtin_documents().values()
        for document in documents
    ]


def phrases(text, size):
    words = re.findall(r"[\u3040-\u9fff]|\w+", text.lower())  # Chinese and Japanese count by the character
    return [" ".join(words[start : start + size]) for start in range(len(words) - size + 1)]


def test_there_is_enough_text(tokenizer, texts):
    assert sum(len(tokenizer(text).input_ids) for text in texts) >= 32_000


def test_nothing_is_repeated(texts):
    within = Counter(phrase for text in texts for phrase in phrases(text, 24))
    across = Counter(phrase for text in texts for phrase in set(phrases(text, 12)))
    assert [phrase for phrase, count in [*within.items(), *across.items()] if count > 1] == []


def test_the_held_out_text_is_held_out(texts):
    held_out = set(phrases(held_out_text(), 8))
    assert len(held_out) > 2000
    assert held_out & {phrase for text in texts for phrase in phrases(text, 8)} == set()


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("bytewise", [False, True])
def test_each_kind_gets_windows_by_its_number_of_documents(tokenizer, bytewise, seed):
    tokenizer = byte_tokenizer() if bytewise else tokenizer  # bytes make other scripts three times as long
    encoder, kinds = Encoder(tokenizer), builtin_documents()
    starts = [(list(encoder.document(document, Notes()))[:64], kind) for kind in kinds for document in kinds[kind]]
    windows = calibration_windows(tokenizer, [], 32, 512, seed)
    assert (windows.tokens.shape, windows.warnings) == ((32, 512), [])
    rows = windows.tokens.tolist()
    counts = Counter(next(kind for start, kind in starts if row[: len(start)] == start) for row in rows)
    assert counts == {kind: pytest.approx(32 * len(kinds[kind]) / len(starts), abs=1) for kind in kinds}
    assert len({tuple(row) for row in rows}) == 32


def test_the_default_windows_are_those_that_unfinished_jobs_began_on(tokenizer):
    """A job resumes only on the same tokens. The digest is of what version 0.1.0 gives."""
    tokens = calibration_windows(tokenizer, [], 32, 512, 0).tokens.tolist()
    assert hashlib.sha256(str(tokens).encode()).hexdigest().startswith("970b6c079d84214f")


def test_the_seed_decides_the_draw(tokenizer):
    first, again, other = (calibration_windows(tokenizer, [], 8, 128, seed).tokens for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_asking_for_more_uses_every_token_once_and_says_so(tokenizer):
    encoder = Encoder(tokenizer)
    everything = Counter(
        token
        for kind in builtin_documents().values()
        for document in kind
        for token in encoder.document(document, Notes())
    )
    windows = calibration_windows(tokenizer, [], 512, 512, 0)
    assert len(windows.tokens) == everything.total() // 512
    assert Counter(windows.tokens.flatten().tolist()) <= everything
    (warning,) = windows.warnings
    assert f"used {windows.tokens.numel():,} tokens" in warning
