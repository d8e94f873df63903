"""Turns a result into what it would be with a record of version 3."""

import json
from dataclasses import asdict
from pathlib import Path

from quantui.results.record import read_record

_LATER = ("source_digest", "lineage", "hub_texts", "rounded", "imported", "id")
CARD = """---
library_name: transformers
tags:
- quantui
- {format}
license: mit
---

# {name}, in the {format} format

For QuantUI, transformers, vLLM.

Made with QuantUI. The weights take 300 kB, and the original's 700 kB. The original's licence, mit, applies.

## Quality

Close to the original. It picks the same next token 85% of the time. On 256 tokens ({name}.txt):

| KL from the original | top-1 agreement | perplexity | original's perplexity |
| --- | --- | --- | --- |
| 0.0812 | 85.0% | 21.00 | 20.00 |

## Recipe

| setting | value |
| --- | --- |
| original | {name} |
| method | GPTQ, balanced effort |
| weights | 4-bit symmetric, groups of 128 |
| calibration | 64 tokens of {name}/merger, seed 0 |

`quantui.json` holds the whole recipe.
"""


def as_version_3(folder):
    record = read_record(folder)
    stored = {key: value for key, value in asdict(record).items() if key not in _LATER}
    (folder / "quantui.json").write_text(json.dumps(stored | {"version": 3, "transformers_loads": True}))
    (folder / "README.md").write_text(CARD.format(name=Path(record.source).name, format=record.recipe.format))
    return folder
