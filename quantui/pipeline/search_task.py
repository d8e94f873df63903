"""A search's task, read and split. Free of torch."""

import filecmp

from quantui.calibration.picture_cells import picture_folders
from quantui.calibration.sources import parse_source
from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path
from quantui.evaluation.marking import DEFAULT_MATCH
from quantui.evaluation.retention import Split, split_task
from quantui.evaluation.task import MAX_ROWS, TaskRow, read_task
from quantui.planning.job_spec import JobSpec
from quantui.planning.search_plan import TaskShape

_BYTES_PER_TOKEN = 3
_TEMPLATE_TOKENS, _PICTURE_TOKENS = 48, 1200


def read_split(
    task: str, match: str | None, seed: int, uploaded: bool = False, most: int = MAX_ROWS
) -> tuple[Split, TaskShape]:
    """An upload cannot name a picture's file. One that lies where the app keeps uploads always counts as such."""
    uploaded = uploaded or not picture_folders(typed_path(task), typed_path(task), None)
    whole = read_task(task, match or DEFAULT_MATCH, uploads={} if uploaded else None, most=most)
    split = split_task(whole, seed)
    notes = [note for note in whole.notes if "repeat another" not in note]
    if split.repeats:
        notes.append(f"Rows of {whole.name} that repeat another, and are left out: {split.repeats:,}.")
    prompts, expected = list(map(_prompt_tokens, split.rows)), sum(_tokens(row.expected_text) for row in split.rows)
    prompt, answer = (total // len(prompts) for total in (sum(prompts), expected))
    return split, TaskShape(len(split.search), len(split.confirmation), prompt, answer, max(prompts), tuple(notes))


def refuse_calibrating_on_task(job: JobSpec) -> None:
    task = typed_path(job.task or "").resolve()
    for source in map(parse_source, job.recipe.calibration):
        if source.kind == "hub":
            continue
        place = source.path.resolve()
        if task.is_relative_to(place) or (place.is_file() and filecmp.cmp(place, task, shallow=False)):
            raise QuantUIError(
                f"The task, {task.name}, is calibration text too, so its rows could not confirm a size that has seen "
                "them. Calibrate on other rows like them, or on the built-in text."
            )


def _prompt_tokens(row: TaskRow) -> int:
    text = "".join(str(turn.get("content")) for turn in row.messages) + str(row.tools or "")
    return _TEMPLATE_TOKENS + _tokens(text) + _PICTURE_TOKENS * (row.picture is not None)


def _tokens(text: str) -> int:
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + 1
