"""What a job is asked to do, whether Python, a terminal or the page asks."""

from dataclasses import dataclass, replace
from pathlib import Path

from quantui.core.errors import QuantUIError, refuse_tokens, require_range
from quantui.engine.reply import DEFAULT_MAX_TOKENS, MAX_CONTEXT
from quantui.methods.recipe import Recipe
from quantui.planning.search_options import DEFAULT_SHARE, recipe_at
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
    task: str | None = None
    """The path of a task. With one, the job searches for the smallest size that keeps `keep_score` of its score."""
    keep_score: float = DEFAULT_SHARE
    among: tuple[str, ...] = ()
    """The sizes to search, such as 4-bit, 250MB or Q4_K_M. Empty takes those that suit the format."""
    match: str | None = None
    """How the task's rows are marked, where they do not say."""
    max_tokens: int = DEFAULT_MAX_TOKENS
    """Of each reply to the task."""
    reasoning: bool | None = None
    """Whether those replies may reason first. None leaves it to the model."""

    def __post_init__(self) -> None:
        refuse_tokens(
            "A name or an address", self.model, self.revision, self.report_text, self.ray, self.base, self.task
        )
        require_range("number of tokens in a reply", self.max_tokens, 1, MAX_CONTEXT)
        if self.more_sizes and not mixes_gguf_types(self.recipe):
            raise QuantUIError(
                "Only GGUF files, each of a named type or a target size, can share a result. "
                "Choose the gguf format, or run a job for each size."
            )
        if max(len(self.recipes), len(self.among)) > MAX_SIZES:
            raise QuantUIError(f"A job makes at most {MAX_SIZES} sizes. Give fewer.")

    def at_size(self, name: str) -> "JobSpec":
        """The ordinary job that makes one of a search's sizes."""
        return replace(self, recipe=recipe_at(self.recipe, name), task=None, among=())

    @property
    def size_names(self) -> list[str]:
        """Empty unless it makes mixes of GGUF types."""
        return [size_name(size_of(recipe)) for recipe in self.recipes if mixes_gguf_types(recipe)]

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """One for each size, however often it was given."""
        return tuple(dict.fromkeys([self.recipe, *(with_size(self.recipe, size) for size in self.more_sizes)]))
