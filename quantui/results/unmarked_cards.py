"""Cards that came with a record of version 3 or less. They name local folders, and do not mark their own lines."""

import re

from quantui.results.card_text import empty_section, has_sections

_TELLTALE = re.compile(
    r"^((Made|Converted) with QuantUI[.,]|`quantui\.json` holds|\| original \|.*\n\| method \|)", re.M
)
_LINES = {
    "summary": (
        r"For QuantUI(, (transformers|vLLM|llama\.cpp|Ollama))*\.",
        r"(Made with QuantUI\. The weights take|Converted with QuantUI, which kept) .*? applies\.",
        r"The weights are floats, for another tool to round or read as they are\.",
    ),
    "quality": (
        r"## Quality$",
        r"(Practically the same as|Close to|Noticeably different from|Far from) the original.* tokens \(.*\):",
        r"\| KL from the original \|.*\n\|[-| ]+\n\|[\d.%| ]+$",
        r"It has not been measured\.",
    ),
    "recipe": (
        r"## Recipe$",
        r"\| setting \| value \|\n\| --- \| --- \|$",
        r"\| (original|method|weights|calibration) \|[^|\n]*\|$",
        r"`quantui\.json` holds the whole recipe\.",
        r"Changes of basis are folded into these weights, .* takes such adapters\.",
        r"Do not load it with `dequantize=True`, .* one width\.",
    ),
}


def with_sections(text: str, title: str | None) -> str:
    """With empty sections in place of QuantUI's lines. `title` is the name that it was headed with, if known."""
    if has_sections(text) or not _TELLTALE.search(text):
        return text
    heading = rf"# {'.*' if title is None else re.escape(title)}, in the [\w-]+ format$"
    for name, lines in (_LINES | {"summary": (heading, *_LINES["summary"])}).items():
        ours = re.compile(rf"^(?:{'|'.join(lines)}) *\n*", re.M)
        if first := ours.search(text):
            text = f"{text[: first.start()]}{empty_section(name)}\n\n{ours.sub('', text[first.start() :])}"
    return text.rstrip("\n") + "\n"
