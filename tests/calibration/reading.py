"""What the reader makes of a source, in plain values."""

from quantui.calibration.notes import Notes
from quantui.calibration.sources import parse_source


def read(source):
    """The documents, with a conversation as its messages, and the notes on them."""
    notes = Notes()
    found = parse_source(str(source)).documents(notes)
    return [each if isinstance(each, str) else each.messages for each in found], notes


def documents(source):
    return read(source)[0]
