"""Runs llama.cpp's converter on several folders, with one start-up: with_converter.py SOURCES FOLDER...

Of a folder whose name starts with mmproj, it converts the vision tower. Of one whose name starts with qwen3_5, it
leaves out the multi-token-prediction layer.
"""

import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
from conversion.base import TextModel

by_hash = TextModel.get_vocab_base_pre


def name_of_splitting(model, tokenizer):
    """The converter knows tokenizers by a hash, and stops at one that was never published."""
    with suppress(NotImplementedError):
        return by_hash(model, tokenizer)
    return "unpublished"


TextModel.get_vocab_base_pre = name_of_splitting
for folder in sys.argv[2:]:
    sys.argv[1:] = [folder, "--outtype", "bf16", "--outfile", f"{folder}.gguf"]
    sys.argv += ["--mmproj"] * Path(folder).name.startswith("mmproj")
    sys.argv += ["--no-mtp"] * Path(folder).name.startswith("qwen3_5")
    convert_hf_to_gguf.main()
