"""The calibration text that ships in assets/calibration: one file for each kind of text."""

import random
import re
from collections import deque
from collections.abc import Iterator

from quantui.calibration import files, rows
from quantui.calibration.encoder import Encoder
from quantui.calibration.notes import Notes
from quantui.calibration.text import read_text
from quantui.core.paths import bundled

_TEXT_KINDS = ("prose", "code", "maths", "languages")
_DOCUMENT_BREAK = re.compile(r"^%%$", re.MULTILINE)


def builtin_documents() -> dict[str, list[rows.Document]]:
    folder = bundled("assets") / "calibration"
    chat = folder / "chat.jsonl"
    kinds = {"chat": list(rows.documents(files.jsonl_rows(chat, Notes()), "messages", str(chat), Notes()))}
    for kind in _TEXT_KINDS:
        parts = _DOCUMENT_BREAK.split(read_text(folder / f"{kind}.txt"))
        kinds[kind] = [part.strip("\n") for part in parts if part.strip()]
    return kinds


def shuffled_tokens(documents: list[rows.Document], encoder: Encoder, width: int, rng: random.Random) -> Iterator[int]:
    """The documents in a random order, arranged so that each window of `width` opens on a new one.

    What does not fit in a window waits until every other document has had a turn. So a script that takes many
    tokens a word gets one window at most before the rest get theirs.
    """
    queue = deque(encoder.document(document, Notes()) for document in rng.sample(documents, len(documents)))
    filled = 0
    while queue:
        tokens = queue.popleft()
        for token in tokens:
            yield token
            filled += 1
            if filled % width == 0:
                queue.append(tokens)
                break
