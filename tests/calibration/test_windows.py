import copy
import random

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from quantui.calibration import encoder
from quantui.calibration.text import held_out_text
from quantui.calibration.windows import calibration_windows

CHAT = [{"role": "user", "content": "What is a quark?"}, {"role": "assistant", "content": "A small particle."}]


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def awkward_text(seed, pieces):
    words = [
        *held_out_text().split(" ")[:300],
        "<|im_end|>",
        "don't",
        "量化模型很小。",
        "é",
        "🙂",
        "नमस्ते",
        "1234567" * 50,
    ]
    rng = random.Random(seed)
    return "".join(rng.choice(words) + rng.choice([" ", " ", " ", "", "\n", "\n\n", "   ", "'"]) for _ in range(pieces))


@pytest.fixture(scope="module")
def bos_tokenizer():
    """Like Llama 2's: a BOS, a space put before the input, and tokens that may span words."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=["<unk>", "<s>"], show_progress=False)
    core.train_from_iterator([*awkward_text(0, 3000).split("\n\n"), str(CHAT)], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=template)


def test_a_text_file_gives_its_first_windows_whatever_the_seed(tokenizer, save):
    text = awkward_text(1, 30_000)
    windows = calibration_windows(tokenizer, [save("long.txt", text)], 96, 512, seed=7)
    assert windows.tokens.dtype == torch.int64
    assert windows.tokens.tolist() == torch.tensor(ids(tokenizer, text)[: 96 * 512]).view(96, 512).tolist()
    assert windows.warnings == []


@pytest.mark.parametrize("name", ["tokenizer", "bos_tokenizer"])
@pytest.mark.parametrize("seed", range(4))
def test_tokenising_in_stretches_equals_tokenising_whole(name, seed, request, monkeypatch):
    tokenizer = request.getfixturevalue(name)
    monkeypatch.setattr(encoder, "CHUNK_CHARACTERS", 5000)
    text, size = awkward_text(seed, 12_000), [2500, 3000, 5001, 9000][seed]
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert list(encoder.Encoder(tokenizer).stream(chunks)) == ids(tokenizer, text)


@pytest.mark.parametrize("sentence", ["One line with no end. ", "量化模型很小。", "1234567890" * 2])
def test_a_huge_file_is_not_tokenised_whole(tokenizer, save, monkeypatch, sentence):
    seen, original = [], encoder.Encoder._ids
    monkeypatch.setattr(encoder.Encoder, "_ids", lambda self, text: seen.append(len(text)) or original(self, text))
    windows = calibration_windows(tokenizer, [save("huge.txt", sentence * 1_000_000)], 4, 512, 0)
    assert windows.tokens.flatten().tolist() == ids(tokenizer, sentence * 1000)[:2048]
    assert sum(seen) < 150_000


def test_every_window_opens_with_bos_and_no_text_is_lost_to_it(bos_tokenizer, save):
    text = awkward_text(2, 500)
    tokens = calibration_windows(bos_tokenizer, [save("a.txt", text)], 4, 32, 0).tokens
    assert tokens[:, 0].tolist() == [bos_tokenizer.bos_token_id] * 4
    assert tokens[:, 1:].flatten().tolist() == ids(bos_tokenizer, text)[: 4 * 31]


def test_a_templates_bos_is_not_doubled(bos_tokenizer, save):
    tokens = calibration_windows(bos_tokenizer, [save("a.jsonl", [{"messages": CHAT}] * 9)], 4, 32, 0).tokens
    assert (tokens == bos_tokenizer.bos_token_id).nonzero().tolist() == [[row, 0] for row in range(4)]


def test_rows_are_packed_in_order_and_conversations_use_the_template(tokenizer, save):
    source = save("mixed.jsonl", [{"text": "First."}, {"messages": CHAT}, {"text": "Last."}])
    expected = [
        *ids(tokenizer, "First.\n\n"),
        *tokenizer.apply_chat_template(CHAT)["input_ids"],
        *ids(tokenizer, "Last.\n\n"),
    ]
    assert calibration_windows(tokenizer, [source], 1, 512, 0).tokens.tolist() == [expected]


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No such role') }}"])
def test_without_a_willing_template_a_conversation_is_plain_text(tokenizer, save, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    windows = calibration_windows(tokenizer, [save("chat.jsonl", [{"messages": CHAT}] * 3)], 1, 512, 0)
    assert tokenizer.decode(windows.tokens[0]) == "User: What is a quark?\n\nAssistant: A small particle.\n\n" * 3
    assert any("as plain text" in text and "No such role" in text for text in windows.warnings) == bool(template)


@pytest.mark.parametrize(
    ("count", "shape", "words"),
    [
        (35, (1, 35), ["used 35 tokens", "of the 160 asked"]),
        (80, (2, 40), ["used 80 tokens", "ran out."]),
        (85, (2, 40), ["used 80 tokens", "the last 5 did not fill"]),
    ],
)
def test_too_little_text_is_never_padded(tokenizer, save, count, shape, words):
    windows = calibration_windows(tokenizer, [save("short.txt", " cat" * count)], 4, 40, 0)
    assert windows.tokens.shape == shape
    assert windows.tokens.unique().tolist() == ids(tokenizer, " cat")
    (warning,) = windows.warnings
    assert all(word in warning for word in words)


def test_sources_mix_evenly_whatever_their_size(tokenizer, save):
    sources = [save("cat.txt", " cat" * 5000), save("dog.txt", " dog" * 64)]
    windows = calibration_windows(tokenizer, sources, 8, 16, 0)
    assert tokenizer.batch_decode(windows.tokens) == [" cat" * 16, " dog" * 16] * 4
    assert windows.warnings == []


def test_a_source_shorter_than_a_window_is_still_used(tokenizer, save):
    sources = [save("dog.txt", " dog" * 5), save("cat.txt", " cat" * 5000)]
    windows = calibration_windows(tokenizer, sources, 3, 16, 0)
    assert tokenizer.batch_decode(windows.tokens) == [" cat" * 16, " cat" * 16, " dog" * 5 + " cat" * 11]
    assert windows.warnings == [f"{sources[0]} ran out after 5 tokens, so the sources are mixed unevenly."]


def test_a_source_left_out_is_named(tokenizer, save):
    sources = [save("cat.txt", " cat" * 99), save("dog.txt", " dog" * 99)]
    (warning,) = calibration_windows(tokenizer, sources, 1, 16, 0).warnings
    assert warning.startswith(f"{sources[1]} was not used")


def test_sources_mix_by_weight_and_say_what_they_gave(tokenizer, save):
    cats, dogs = save("cat.txt", " cat" * 5000), save("dog.jsonl", [{"text": " dog" * 9}] * 99)
    row = len(ids(tokenizer, " dog" * 9 + "\n\n"))
    windows = calibration_windows(tokenizer, [f"{cats},weight=1.5", f"{dogs},weight=0.5"], 8, 16, 0)
    assert sum("cat" in text for text in tokenizer.batch_decode(windows.tokens)) == 6
    assert list(map(str, windows.used)) == [f"96 tokens from {cats}", f"32 tokens from {-(-32 // row)} rows of {dogs}"]


@pytest.mark.parametrize("counts", [(5, 500), (120, 27), (60, 40)])
def test_the_tokens_reported_add_up_to_those_used(bos_tokenizer, save, counts):
    sources = [save(f"{count}.txt", " the" * count) for count in counts]
    windows = calibration_windows(bos_tokenizer, sources, 6, 16, 0)
    assert sum(use.tokens for use in windows.used) == windows.tokens.numel()


def test_files_left_out_of_a_folder_are_counted(tokenizer, save, tmp_path):
    for name in ("train.txt", "test.txt", "scan.pdf", "README.md", ".DS_Store"):
        save(f"data/{name}", " cat" * 99)
    (warning,) = calibration_windows(tokenizer, [str(tmp_path / "data")], 1, 16, 0).warnings
    assert "'README.md', 'scan.pdf', 'test.txt' are left out" in warning
