"""Which models the names on the two sides mean, and whether one was made from the other."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path
from quantui.jobs.caller import Caller
from quantui.jobs.conversation import Answer, ChatModel
from quantui.jobs.results import ListedModel, list_results
from quantui.jobs.store import list_jobs
from quantui.results.record import Record, read_record
from quantui.sources.names import split_hub_name


def pair_up(chosen: Mapping[int, ChatModel], caller: Caller) -> dict[int, Answer]:
    """A result's name becomes its path. The original of the result beside it is taken at the recorded commit."""
    results, answers = list_results(caller.owner), {}
    for side, choice in chosen.items():
        model = _located(choice, results, caller)
        draft = choice.draft and _located(ChatModel(choice.draft), results, caller).model
        # A result may draft for its original, and gains nothing by drafting for itself.
        answers[side] = Answer(choice.model, replace(model, draft=None if draft == model.model else draft))
    for answer in answers.values():
        for other in (each for each in answers.values() if each is not answer):
            made = _result(other.model, results, caller)
            if made and made.source and _is_source(answer.model, made, caller):
                answer.original = True
                answer.model = replace(answer.model, revision=None if _path(answer.model, caller) else made.revision)
                answer.model = replace(answer.model, base=made.base or None)
    return answers


def _located(choice: ChatModel, results: Sequence[ListedModel], caller: Caller) -> ChatModel:
    models = [model for result in results for model in result.models]
    if result := next((result for result in (*results, *models) if result.name == choice.model), None):
        return replace(choice, model=str(result.path), listed=True)
    if any(job.name == choice.model and not job.destination for job in list_jobs(caller.owner)):
        raise QuantUIError(f"The result {choice.model} has been deleted, or is not finished. Choose another model.")
    if (path := _path(choice, caller)) and (same := [each for each in models if each.path.resolve() == path]):
        return replace(choice, model=str(same[0].path), listed=True)
    return choice


def _result(choice: ChatModel, results: Sequence[ListedModel], caller: Caller) -> ListedModel | Record | None:
    """Listed or not, and named by its folder or by its GGUF file."""
    if path := _path(choice, caller):
        folder = path if path.is_dir() else path.parent
        with suppress(QuantUIError, OSError):
            listed = (each for place in (path, folder) for each in results if each.folder.resolve() == place)
            return next(listed, None) or read_record(folder)
    return None


def _is_source(choice: ChatModel, made: ListedModel | Record, caller: Caller) -> bool:
    if path := _path(choice, caller):
        return path == Path(os.path.realpath(made.source))
    name, revision = split_hub_name(choice.model) or ("", None)
    return name.casefold() == made.source.casefold() and revision in (None, made.revision)


def _path(choice: ChatModel, caller: Caller) -> Path | None:
    """What a visitor types is never looked up on a public app's disk."""
    if caller.limits and not choice.listed:
        return None
    path = typed_path(choice.model)
    return path.resolve() if os.path.exists(path) else None  # noqa: PTH110
