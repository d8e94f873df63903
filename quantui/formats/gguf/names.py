"""What a GGUF file calls its model."""

import re

PHI3 = re.compile(r"(phi)-?3", re.IGNORECASE)
"""With this in a model's name, llama.cpp lets special tokens take the spaces after them."""


def plain_name(family: str, parameters: int) -> str:
    """Such as Llama-135M, for a model whose only other name is its folder's."""
    from gguf.utility import model_weight_count_rounded_notation

    return f"{family.title()}-{model_weight_count_rounded_notation(parameters)}"
