"""The options that say how large a result is, checked against each other."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.ggml_types import BLOCK
from quantui.core.paths import unquote
from quantui.formats.gguf.mixes import usual_name
from quantui.planning.sizes import SizeChoice, parse_targets


def size_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """`gguf_type` and `target_size` as given, which may each name several, as the fields of a `Recipe` and its spec."""
    names = [] if options.get("gguf_type") is None else parse_types(options["gguf_type"])
    targets = [] if options.get("target_size") is None else parse_targets(options["target_size"])
    for option, listed in (("gguf_type", names), ("target_size", targets)):
        if options.get(option) is not None and not listed:
            raise QuantUIError(f"The list for {option} is empty. Give at least one size, or leave it out.")
    sizes: list[SizeChoice] = list(dict.fromkeys([*names, *targets]))
    if not sizes:
        return {}
    format = options.get("format", "gguf" if names else None)
    if names and format != "gguf":
        raise QuantUIError(
            f"{names[0]} is a GGUF type, which the {format} format cannot hold. "
            "Leave out the format, or give bits or a target size in place of the type."
        )
    _refuse_integer_options(options, "A GGUF type" if names else "A target size", format == "gguf")
    first = {"gguf_type": names[0], "target_size": None, "format": format} if names else {"target_size": targets[0]}
    return first | {"more_sizes": tuple(sizes[1:])}


def parse_types(typed: object) -> list[str]:
    """The names in `q4_k_m,IQ4_XS`, or in a list of such."""
    if isinstance(typed, Iterable) and not isinstance(typed, str | bytes):
        return [name for each in typed for name in parse_types(each)]
    parts = re.split(r"[,;\s]+", unquote(unicodedata.normalize("NFKC", str(typed))))
    return [usual_name(part) for part in parts if part] or [usual_name(typed)]


def _refuse_integer_options(options: Mapping[str, Any], size: str, is_gguf: bool) -> None:
    if "bits" in options:
        raise QuantUIError(f"{size} chooses the bits for each layer. Give one or the other.")
    for option, on_page in (("group_size", "Set Group size to Auto"), ("asymmetric", "Untick Asymmetric")):
        if is_gguf and options.get(option) not in (None, False, BLOCK):
            undo = remedy(
                command=f"Leave out the {option.replace('_', '-')} option", page=f"{on_page} in Expert settings"
            )
            raise QuantUIError(
                f"{size} chooses among GGUF's own types, each with its own groups and zero points. "
                f"{undo}, or ask for bits."
            )
