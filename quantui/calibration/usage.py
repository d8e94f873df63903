"""What calibration took from a source. Apart from `windows` so that the page needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceUsage:
    source: str
    rows: int | None
    """The last may be only partly used. None for a text file, and for the built-in text."""
    tokens: int

    def __str__(self) -> str:
        rows = "" if self.rows is None else f"{self.rows:,} row{'s' * (self.rows != 1)} of "
        return f"{self.tokens:,} tokens from {rows}{self.source}"
