"""The rarer settings of a generation config. transformers' own processors apply them, for the few models with any."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
import transformers as hf

from quantui.backends.decoder import Logits
from quantui.sources.generation_config import GenerationConfig


class LogitsProcessors:
    """For one sequence, of at most `limit` tokens after a prompt of `prompt` tokens."""

    def __init__(self, config: GenerationConfig, end_tokens: Collection[int], prompt: int, limit: int) -> None:
        ends, shortest = sorted(end_tokens), max(config.min_length or 0, prompt + (config.min_new_tokens or 0))
        self._bans, self._cuts = hf.LogitsProcessorList(), hf.LogitsProcessorList()
        if config.sequence_bias:
            biases: Any = {tuple(ids): bias for ids, bias in config.sequence_bias}
            self._bans.append(hf.SequenceBiasLogitsProcessor(biases))
        if config.no_repeat_ngram_size:
            self._bans.append(hf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        if words := [ids for ids in config.bad_words_ids if len(ids) > 1 or ids[0] not in ends]:
            self._bans.append(hf.NoBadWordsLogitsProcessor(words))
        if ends and shortest > prompt:
            self._bans.append(hf.MinLengthLogitsProcessor(shortest, ends))
        if config.forced_bos_token_id is not None:
            self._bans.append(hf.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
        if config.forced_eos_token_id:
            self._bans.append(hf.ForcedEOSTokenLogitsProcessor(prompt + limit, config.forced_eos_token_id))
        if ends and config.exponential_decay_length_penalty:
            self._bans.append(hf.ExponentialDecayLengthPenalty(config.exponential_decay_length_penalty, ends, prompt))
        if config.suppress_tokens:
            self._bans.append(hf.SuppressTokensLogitsProcessor(config.suppress_tokens))
        if config.begin_suppress_tokens:
            self._bans.append(hf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, prompt))
        for cut, share in (
            (hf.TypicalLogitsWarper, config.typical_p),
            (hf.EpsilonLogitsWarper, config.epsilon_cutoff),
            (hf.EtaLogitsWarper, config.eta_cutoff),
        ):
            if share and share < 1:
                self._cuts.append(cut(share))

    def ban(self, logits: Logits, history: Sequence[int]) -> Logits:
        """What holds whether or not the model samples."""
        return _apply(self._bans, logits, history) if self._bans else logits

    def cut(self, weights: Logits) -> Logits:
        """Zeros among the weights of the tokens that sampling has kept so far."""
        return np.exp(_apply(self._cuts, np.log(weights), [])) if self._cuts else weights


def _apply(processors: hf.LogitsProcessorList, logits: Logits, history: Sequence[int]) -> Logits:
    return processors(torch.LongTensor([history]), torch.tensor(logits)[None])[0].numpy()
