"""The files that go with a request: a schema, a grammar, tools or a chat template."""

from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path

MAX_FILE_CHARACTERS = 2_000_000


def read_short_text(given: str | Path) -> str:
    from quantui.calibration.notes import Notes  # Slow to import, and every command comes this way.
    from quantui.calibration.text import raw_chunks

    text = ""
    for chunk in raw_chunks(path := typed_path(given), Notes()):
        if len(text := text + chunk) > MAX_FILE_CHARACTERS:
            raise QuantUIError(f"{path} is over {MAX_FILE_CHARACTERS:,} characters. Check that it is the right file.")
    return text.removeprefix("\ufeff")
