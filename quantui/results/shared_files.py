"""A result's files as others get them, in a download or an upload. Its folder may hold anything, and is only read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import encoding_of
from quantui.formats.registry import own_files
from quantui.formats.sharing import SharedFile
from quantui.results.card import card_file, current_card, read_card, unrecorded_card
from quantui.results.card_text import has_sections
from quantui.results.record import RECORD_FILE, Record, read_record, record_file
from quantui.results.size_plot import PLOT_FILE, plot_file
from quantui.sources.headers import CONFIG_FILE, read_json_object
from quantui.sources.lineage import CARD_FILE, Lineage, lineage_of
from quantui.sources.local_names import cached_hub_name, cleaned_json
from quantui.sources.side_files import Content, is_stray_link, side_contents, stray_links
from quantui.sources.source import Source, inspect_source


@dataclass(frozen=True)
class Shared:
    name: str
    """For a zip or a repository. The result's own may be that of a local folder."""
    files: dict[str, SharedFile]
    left_out: list[str]

    @property
    def card(self) -> str:
        return self.files[CARD_FILE].head.decode(errors="replace")


def shared_files(folder: Path, record: Record | None) -> Shared:
    record = record and record.found_in(folder)
    # This refuses weights that are missing or cut short.
    source, *others = map(inspect_source, record.paths(folder) if record else [folder])
    if source.adapter:
        raise QuantUIError(
            f"{folder} holds an adapter, so its weights alone are not the model. Move adapter_config.json and "
            "adapter_model.* out of it to share the weights, or quantize the folder to merge the adapter in."
        )
    if source.lone_gguf:
        raise QuantUIError(f"{source.name} is a GGUF file that stands alone. Copy or upload the file itself.")
    stored = encoding_of(source).format
    format = record.recipe.format if record else stored.name
    lineage = record.lineage if record else lineage_of(source)
    weights = {path.relative_to(source.folder).as_posix() for path in source.weight_files()}
    linked = copied_through_links(record)
    contents = {name: content for name, content in side_contents(folder).items() if name not in linked}
    versions = read_json_object(folder / CONFIG_FILE).get("configuration_files") or ()
    settings = [path.name for path in folder.glob("config.*.json") if path.name in versions]
    settings += [CONFIG_FILE, *_indexes(folder, weights), *own_files()]
    for name in settings:
        if name.endswith(".json") and (folder / name).is_file() and not is_stray_link(folder, name):
            contents[name] = cleaned_json(folder / name, folder, [*contents, *weights, *settings])
    contents[CARD_FILE] = card_file(current_card(folder, record) if record else _card(source, format, lineage))
    if record:
        contents[RECORD_FILE] = record_file(record)
        if plot := plot_file(record):
            contents[PLOT_FILE] = plot
    files = {name: _whole(content) for name, content in contents.items()}
    hub_name = record.source if record and record.revision else cached_hub_name(folder)
    for each in (source, *others):
        files |= stored.shared_weights(each, hub_name or None)
    tops = {name.partition("/")[0] for name in (*files, *weights)}
    left_out = [path.name + "/" * path.is_dir() for path in sorted(folder.iterdir()) if path.name not in tops]
    return Shared(f"{lineage.name.rpartition('/')[2] or 'model'}-{format}", dict(sorted(files.items())), left_out)


def copied_through_links(record: Record | None) -> list[str]:
    """Before record version 4, a job copied whatever its source's links led to."""
    if record is None or record.source_digest or not Path(record.source).is_absolute():
        return []
    names = []
    with suppress(OSError, QuantUIError):
        names = stray_links(Path(record.source))
        if (earlier := read_record(Path(record.source))).created < record.created:  # It was made from a result.
            names += copied_through_links(earlier)
    return names


def _whole(content: Content) -> SharedFile:
    return SharedFile(content) if isinstance(content, bytes) else SharedFile(path=content)


def _indexes(folder: Path, weights: set[str]) -> list[str]:
    found = []
    for path in folder.glob("*.index*.json"):
        with suppress(QuantUIError, LookupError, TypeError, AttributeError):
            if set(read_json_object(path)["weight_map"].values()) == weights:
                found.append(path.name)
    return found


def _card(source: Source, format: str, lineage: Lineage) -> str:
    """Another tool's card is kept only if it is public already, since trainers write their folders into theirs."""
    earlier = read_card(source.folder / CARD_FILE, None)
    if earlier and cached_hub_name(source.folder):
        return earlier
    return unrecorded_card(source.folder, format, lineage).applied_to(earlier if has_sections(earlier) else "")
