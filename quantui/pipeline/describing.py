"""The record and the card that a conversion takes over from its source."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import encoding_of
from quantui.formats.registry import FORMATS, weight_bytes
from quantui.results.card import card_of, read_card, unrecorded_card, write_card
from quantui.results.card_text import has_sections
from quantui.results.private_facts import keep_seen_text, new_result_id, read_seen_text
from quantui.results.record import RECORD_FILE, Record, read_record, write_record
from quantui.results.shared_files import copied_through_links
from quantui.sources.lineage import CARD_FILE, fetch_if_there, lineage_of
from quantui.sources.source import Source


def carried_record(source: Source, folder: Path, format: str, warn: Callable[[str], None]) -> Record | None:
    """For the same weights in `folder`, so it still tells what made them. None for another tool's checkpoint."""
    fetch_if_there(source, RECORD_FILE)
    if not (source.folder / RECORD_FILE).exists():
        return None
    try:
        record = read_record(source.folder)
    except QuantUIError as error:
        warn(f"The copy does not say how it was quantized: {error}")
        return None
    keep_seen_text(own_id := new_result_id(), read_seen_text(record.id))
    rounds_tables = FORMATS[format].rounds_tables and encoding_of(source).format.name != format
    return replace(
        record,
        recipe=replace(record.recipe, format=format),
        size_bytes=weight_bytes(folder),
        created=time.time(),
        report=None if rounds_tables else record.report,
        id=own_id,
    )


def describe_conversion(source: Source, folder: Path, format: str, record: Record | None) -> None:
    """Edits to a card of QuantUI's go along. Another tool's card is not copied."""
    fetch_if_there(source, CARD_FILE)
    ours = (source.folder / RECORD_FILE).exists()
    earlier = read_card(source.folder / CARD_FILE, record.source if record and ours else None)
    for name in copied_through_links(record):
        (folder / name).unlink(missing_ok=True)
    card = card_of(folder, record) if record else unrecorded_card(folder, format, lineage_of(source))
    write_card(folder, card.applied_to(earlier if ours or has_sections(earlier) else ""))
    if record:
        write_record(folder, record)
