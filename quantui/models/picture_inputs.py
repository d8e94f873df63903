"""Runs transformers' model on tokens among which are a picture's, with or without its tower in it."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantui.models.picture_tokens import PictureToken, ahead, behind, places


@contextmanager
def showing(
    model: Any, tokens: Sequence[int], start: int, device: torch.device, cache: Any = None
) -> Iterator[dict[str, Any]]:
    """The model's arguments for the tokens from `start` on, which hold only meanwhile. `cache` has those before."""
    text, new = model.config.get_text_config(), tokens[start:]
    shown = {at: token for at, token in enumerate(new) if isinstance(token, PictureToken)}
    # Gemma 4 looks a picture's tokens up as padding in its other tables.
    padding = text.pad_token_id if type(text.pad_token_id) is int and text.pad_token_id >= 0 else 0
    ids = [padding if at in shown else token for at, token in enumerate(new)]
    arguments: dict[str, Any] = {"input_ids": torch.tensor([ids], device=device)}
    if any(isinstance(token, PictureToken) and token.picture.columns for token in tokens):
        arguments["position_ids"] = torch.tensor([*places(tokens, 0)][start:], device=device).T[:, None]
    if any(map(ahead, shown.values())):
        arguments["attention_mask"] = _masks(text, tokens, start, device, cache)

    def with_rows(_: object, given: object, embedded: Tensor) -> Tensor:
        if shown:
            rows = np.stack([token.picture.rows[token.row] for token in shown.values()])
            embedded[0, list(shown)] = torch.from_numpy(rows).to(embedded)
        return embedded

    with model.get_input_embeddings().register_forward_hook(with_rows):
        yield arguments


def _masks(text: Any, tokens: Sequence[int], start: int, device: torch.device, cache: Any) -> Any:
    """By the family's own rule of which layers let a run of a picture's tokens see each other."""
    family = text.model_type.removesuffix("_text")
    create = importlib.import_module(f"transformers.models.{family}.modeling_{family}").create_masks_for_vision_model
    runs = accumulate(not behind(token) for token in tokens)
    numbers = [run if isinstance(token, PictureToken) else -1 for run, token in zip(runs, tokens, strict=True)]
    return create(
        config=text,
        inputs_embeds=torch.empty(1, len(tokens) - start, 0, device=device),
        attention_mask=None,
        cache=cache,
        position_ids=None,
        block_sequence_ids=torch.tensor([numbers], device=device),
    )
