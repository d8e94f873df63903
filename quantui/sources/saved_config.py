"""The config that a result gets from its source."""

from typing import Any

import torch

from quantui.formats.encoding import FLOAT_TYPES, float_type
from quantui.formats.reader import Checkpoint
from quantui.sources.adapter import embedding_table, with_settings
from quantui.sources.source import Source


def saved_config(source: Source) -> dict[str, Any]:
    """Of the model in floats. It may read weights, so ask once they are downloaded."""
    config = source.float_config()
    if not (config.get("dtype") or config.get("torch_dtype")):  # Loaders would go by whichever tensor comes first.
        config["dtype"] = next(name for name, stored in FLOAT_TYPES.items() if stored == float_type(source))
    # transformers unties a stored head that differs from the table, but other runtimes believe the config.
    if config.get("tie_word_embeddings") is not False and _head_differs(Checkpoint(source)):
        return with_settings(config, {"tie_word_embeddings": False})
    return config


def _head_differs(checkpoint: Checkpoint) -> bool:
    names = checkpoint.float_names()
    table, head = embedding_table(names), next((name for name in names if name.endswith("lm_head.weight")), None)
    return bool(table and head and not torch.equal(checkpoint.tensor(table), checkpoint.tensor(head)))
