"""The calibration text as the model will see it, worked out in a child process so that the caller needs no torch."""

from dataclasses import dataclass
from multiprocessing.connection import Connection

from quantui.calibration.sources import check_sources
from quantui.calibration.usage import SourceUsage
from quantui.core.child import Child
from quantui.core.errors import QuantUIError
from quantui.methods.recipe import Recipe
from quantui.sources.hub import current_token, using_token

_TIMEOUT_SECONDS = 180
_WINDOWS_SHOWN = 4
_TOKENS_SHOWN = 512


@dataclass(frozen=True)
class Preview:
    used: list[SourceUsage]
    samples: list[str]
    """The first windows, decoded with their special tokens."""
    warnings: list[str]


def preview(
    model: str, recipe: Recipe, revision: str | None = None, *, trust_remote_code: bool = False, base: str | None = None
) -> Preview:
    """Takes some seconds, and downloads the tokenizer but no weights. Uses the caller's Hub token."""
    check_sources(recipe.calibration)
    token = current_token()
    arguments = model, recipe, revision, trust_remote_code, base, "" if token is False else token
    with Child(_make, *arguments, memory_remedy="Ask for fewer samples.") as child:
        found: Preview | None = child.receive(_TIMEOUT_SECONDS)
    if found is None:
        raise QuantUIError("The preview took too long. Ask for fewer samples, or start the job without it.")
    return found


def _make(
    connection: Connection,
    model: str,
    recipe: Recipe,
    revision: str | None,
    trusted: bool,
    base: str | None,
    token: str | None,
) -> None:
    from quantui.calibration.windows import calibration_windows
    from quantui.models.picture_table import PictureTable
    from quantui.sources import model_classes
    from quantui.sources.source import fetch_side_files, inspect_source

    with using_token(token):
        source = inspect_source(model, revision, trust_remote_code=trusted, base=base)
        fetch_side_files(source)
        tokenizer = model_classes.tokenizer(source)
        settings, pictures = (recipe.calibration, recipe.samples, recipe.length, recipe.seed), PictureTable(source)
        windows = calibration_windows(tokenizer, *settings, pictures=pictures)
    shown = pictures.plain(windows.tokens[:_WINDOWS_SHOWN, :_TOKENS_SHOWN]).tolist()
    connection.send(Preview(windows.used, [str(tokenizer.decode(window)) for window in shown], windows.warnings))
