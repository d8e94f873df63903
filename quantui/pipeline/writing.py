"""More calibration text, which the original writes itself. Hessians from a few thousand tokens are partly noise."""

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantui.backends.decoder import Decoder, Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.library import fastest_native
from quantui.backends.native import NativeDecoder
from quantui.calibration.windows import calibration_windows
from quantui.core.progress import ignore_steps
from quantui.core.tracker import WRITING, Tracker
from quantui.formats.destination import WRITTEN_FILE
from quantui.formats.reader import Checkpoint
from quantui.methods.recipe import WRITTEN_PER_GIVEN
from quantui.pipeline.activation_file import ActivationFile
from quantui.pipeline.journal import Journal
from quantui.planning.writing import Writing, windows_at_once

# Hot text drifts into nonsense, but reaches the rare words that rounding hurts most and other text leaves out.
_COOLEST, _HOTTEST = 0.9, 1.2
_PROMPT_SHARE = 8  # A prompt is an eighth of a window.


def choose_prompts(tokenizer: PreTrainedTokenizerBase, given: Tensor, count: int, seed: int) -> Tensor:
    """Stretches of the `given` windows and, for one in three, of the built-in text, so that no skill goes unseen."""
    length, generator = given.shape[1], torch.Generator().manual_seed(seed)
    size = length // _PROMPT_SHARE

    def stretches(windows: Tensor, count: int) -> Tensor:
        """They keep their window's first token, which some models need to be BOS."""
        chosen = windows[torch.arange(count) % len(windows)]
        starts = torch.randint(1, length - size, (count, 1), generator=generator)
        return torch.cat([chosen[:, :1], chosen.gather(1, starts + torch.arange(size - 1))], 1)

    given = given[(given >= 0).all(1)]  # A stretch of a picture is nothing to go on from.
    others = count // 3 if len(given) else count
    builtin = calibration_windows(tokenizer, (), max(1, others), length, seed).tokens
    return torch.cat([stretches(given if len(given) else builtin, count - others), stretches(builtin, others)])


def written_windows(
    checkpoint: Checkpoint, given: Tensor, seed: int, planned: Writing, journal: Journal, tracker: Tracker
) -> list[Tensor]:
    """Batches like the `given` windows. Each is saved, and an attempt goes on from those of the one before."""
    # Its float32 holds any token exactly. Its notes are the number of windows wanted.
    saved, length = ActivationFile(journal.workspace.folder / WRITTEN_FILE, torch.device("cpu")), given.shape[1]
    if saved.exists():
        done, wanted = [batch.long() for batch in saved], saved.notes
    else:  # A job that was begun without writing goes on without.
        done, wanted = [], 0 if journal.resumed else min(planned.windows, WRITTEN_PER_GIVEN * len(given))
    count = sum(map(len, done))

    def save() -> None:
        saved.write_named(((str(number), batch) for number, batch in enumerate(done)), wanted)
        journal.commit(written_tokens=count * length)

    if not done or count < wanted:
        for note in planned.notes:
            journal.warn(note)
    if count == wanted:
        return done
    if not planned.windows:  # There is less memory than there was.
        wanted = count
        save()
        return done
    on_step = tracker.steps(WRITING, "windows")
    on_step(count, wanted)
    path, threads = str(fastest_native()), torch.get_num_threads()
    decoder = NativeDecoder(checkpoint, path, length, threads, ignore_steps, caches_weights=False)
    prompts = choose_prompts(checkpoint.tokenizer(), given, wanted, seed)
    for batch in prompts.split(windows_at_once(length))[len(done) :]:
        done.append(continued(decoder, batch, length, seed + len(done)))
        count += len(batch)
        save()
        on_step(count, wanted)
    return done


def continued(decoder: Decoder, prompts: Tensor, length: int, seed: int) -> Tensor:
    """Each prompt, sampled on to `length` tokens. An end of text is a token like any other."""
    generator, texts = torch.Generator().manual_seed(seed), prompts.tolist()
    for slot, text in enumerate(texts):
        decoder.release(slot)
        for first in range(0, len(text) - 1, PROMPT_CHUNK):
            decoder.forward([Step(slot, first, text[:-1][first : first + PROMPT_CHUNK], 0)])
    temperatures = torch.empty(len(texts), 1).uniform_(_COOLEST, _HOTTEST, generator=generator)
    for position in range(prompts.shape[1] - 1, length - 1):
        logits = decoder.forward([Step(slot, position, text[-1:], 1) for slot, text in enumerate(texts)])
        totals = (torch.from_numpy(logits) / temperatures).softmax(1).cumsum_(1)
        # `multinomial` would draw a number for every entry of the vocabulary.
        draws = torch.rand(len(texts), 1, generator=generator) * totals[:, -1:]
        tokens = torch.searchsorted(totals, draws).clamp_(max=totals.shape[1] - 1)
        for text, token in zip(texts, tokens[:, 0].tolist(), strict=True):
            text.append(token)
    return torch.tensor(texts)
