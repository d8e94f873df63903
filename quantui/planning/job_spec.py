"""What a job is asked to do, whether Python, a terminal or the page asks."""

from dataclasses import dataclass
from pathlib import Path

from quantui.core.errors import QuantUIError, refuse_tokens
from quantui.methods.recipe import Recipe
from quantui.planning.sizes import SizeChoice, mixes_gguf_types, size_name, size_of, with_size

MAX_SIZES = 32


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
    more_sizes: tuple[SizeChoice, ...] = ()
    """Further GGUF files of the same result. Each is made as `recipe` is, but for its size."""
    base: str | None = None
    """For an adapter, the model to merge it into, in place of the one that it names. A queued job has the commit."""

    def __post_init__(self) -> None:
        refuse_tokens("A name or an address", self.model, self.revision, self.report_text, self.ray, self.base)
        if self.more_sizes and not mixes_gguf_types(self.recipe):
            raise QuantUIError(
                "Only GGUF files, each of a named type or a target size, can share a result. "
                "Choose the gguf format, or run a job for each size."
            )
        if len(self.recipes) > MAX_SIZES:
            raise QuantUIError(f"A job makes at most {MAX_SIZES} sizes. Give fewer.")

    @property
    def size_names(self) -> list[str]:
        """Empty unless it makes mixes of GGUF types."""
        return [size_name(size_of(recipe)) for recipe in self.recipes if mixes_gguf_types(recipe)]

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """One for each size, however often it was given."""
        return tuple(dict.fromkeys([self.recipe, *(with_size(self.recipe, size) for size in self.more_sizes)]))
