"""`quantui.compare`: from names and paths to a comparison. All that needs no torch is refused before it is imported."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.paths import typed_path
from quantui.core.progress import OnProgress
from quantui.engine.reply import DEFAULT_MAX_TOKENS
from quantui.engine.template_override import read_template
from quantui.evaluation.compared import Compared
from quantui.evaluation.entrants import Entrant, Settings, entrants_of, require_models
from quantui.evaluation.marking import DEFAULT_MATCH
from quantui.evaluation.task import read_task
from quantui.jobs.results import first_model, listed_path
from quantui.results.record import read_record
from quantui.sources.source import Source, inspect_source

logger = logging.getLogger(__name__)


def compare(
    models: Sequence[str | Path] | str | Path,
    *,
    source: str | Path | None = None,
    base: str | Path | None = None,
    task: str | Path | None = None,
    match: str = DEFAULT_MATCH,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    reasoning: bool | str | None = None,
    chat_template: str | Path | None = None,
    text: str | Path | None = None,
    windows: int = 16,
    length: int = 512,
    lm_eval: Sequence[str] | str = (),
    lm_eval_limit: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
    on_figures: Callable[[Compared], None] = lambda so_far: None,
) -> Compared:
    """The size, speed, KL and task score of each model, beside those of `source` (by default the one they record)."""
    standard = ",".join([lm_eval] if isinstance(lm_eval, str) else map(str, lm_eval)).split(",")
    settings = Settings(
        max_tokens=max_tokens,
        reasoning=reasoning,
        chat_template=None if chat_template is None else read_template(chat_template),
        text=text,
        windows=windows,
        length=length,
        lm_eval=tuple(filter(None, map(str.strip, standard))),
        lm_eval_limit=lm_eval_limit,
        backend=backend,
        threads=threads,
    )
    rows = None if task is None else read_task(task, match)
    named = [each for typed in ([models] if isinstance(models, str | Path) else models) for each in located(typed)]
    require_models(len(named))
    entrants = entrants_of([(name, inspect_source(at, trust_remote_code=trust_remote_code)) for name, at in named])
    original = original_of(entrants, as_listed(source) if isinstance(source, str) else source, trust_remote_code, base)
    from quantui.evaluation.compare import Contest

    return Contest(entrants, original, rows, settings, on_progress).run(on_figures)


def as_listed(model: str) -> str:
    """The result that the app lists under this name, or one size of it. A path comes first."""
    return model if "/" in model or os.path.lexists(model) else str(listed_path(model) or model)


def located(typed: str | Path) -> Iterator[tuple[str, str | Path]]:
    """What to call a model, and where it is. A result of several sizes gives each, largest first."""
    place = as_listed(typed) if isinstance(typed, str) else typed
    if first_model(folder := typed_path(place)) == folder:
        yield str(typed), place
        return
    for size in reversed(read_record(folder).found_in(folder).sizes):
        yield f"{str(typed).rstrip('/')}:{size.name}", folder / size.files[0]


def original_of(
    entrants: Sequence[Entrant], typed: str | Path | None, trust_remote_code: bool, base: str | Path | None = None
) -> Source:
    from quantui.evaluation.original import find_original, naming_remedy, stated_original

    recorded = [each for each in entrants if each.record]
    if typed is not None:  # A recorded Hub model is taken at its recorded commit.
        same = next((each.record for each in recorded if each.record and each.record.source == str(typed)), None)
        return find_original(same, typed, trust_remote_code, base)
    naming = remedy(command="Name the original with --source.", page="Fill in Their original.")
    digests = {each.record.source_digest: each.name for each in recorded if each.record and each.record.source_digest}
    if len(digests) > 1:
        raise QuantUIError(f"{' and '.join(digests.values())} were made from different originals. Compare them apart.")
    causes = []
    for each in (*recorded, *(each for each in entrants if each.source.gguf and not each.record)):
        try:
            stated = None if each.record else stated_original(each.source)
            original = find_original(each.record, stated, trust_remote_code, base)
        except QuantUIError as error:
            cause = f"{each.name} does not lead to its original. {str(error).removesuffix(naming_remedy()).rstrip()}"
            causes.append(cause)
        else:
            if stated:
                logger.warning("Comparing with %s, which %s names as its original.", stated, each.name)
            return original
    raise QuantUIError(f"{causes[0] if causes else 'The original of these models is not known.'} {naming}")
