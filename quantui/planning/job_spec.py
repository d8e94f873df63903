"""What a job is asked to do, whether Python, a terminal or the page asks."""

from dataclasses import dataclass
from pathlib import Path

from quantui.core.errors import refuse_tokens
from quantui.methods.recipe import Recipe


@dataclass(frozen=True)
class JobSpec:
    """What to quantize, and how."""

    model: str | Path
    """A Hub name or a folder. A `Path`, which only Python can give, is never taken for a Hub name."""
    recipe: Recipe
    device: str = "auto"
    report_text: str | None = None
    """The path of a text to score the result on, in place of the built-in one."""
    revision: str | None = None
    """On the Hub. A queued job has the commit."""
    max_memory: str | int | None = None
    threads: int | None = None
    ray: str | None = None
    trust_remote_code: bool = False
    report: bool = True

    def __post_init__(self) -> None:
        refuse_tokens("A name or an address", self.model, self.revision, self.report_text, self.ray)
