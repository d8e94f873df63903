"""What reading a source left out or had to decide, so that its user can be told."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_FIELDS_NAMED = 30
_REMARKS_SHOWN = 5


@dataclass
class Notes:
    unused: dict[str, None] = field(default_factory=dict)
    """The names of fields that held something and were not used, in the order met."""
    remarks: dict[str, None] = field(default_factory=dict)

    def leave_out(self, names: Iterable[str]) -> None:
        self.unused.update(dict.fromkeys(names))

    def remark(self, sentence: str) -> None:
        self.remarks[sentence] = None

    def sentences(self, source: str) -> list[str]:
        sentences = list(self.remarks)[:_REMARKS_SHOWN]
        if (more := len(self.remarks) - len(sentences)) > 0:
            sentences.append(f"{source} has {more:,} more such remarks.")
        if self.unused:
            sentences.append(f"These fields of {source} are not used: {listed(self.unused)}.")
        return sentences


def listed(names: Iterable[str]) -> str:
    quoted = [f"{name!r:.80}" for name in names]
    more = len(quoted) - _FIELDS_NAMED
    return ", ".join(quoted[:_FIELDS_NAMED]) + (f" and {more:,} more" if more > 0 else "")
