"""Uploads a result to the Hugging Face Hub, with its model card."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import httpx, validate_repo_id

from quantui.checkpoint.headers import INDEX_FILE
from quantui.checkpoint.source import inspect_source
from quantui.errors import QuantUIError
from quantui.paths import typed_path, unquote
from quantui.quality.card import CARD_FILE, Licence, licence_in, shareable, standing_card
from quantui.quality.record import RECORD_FILE, Record, read_record, record_text

_HUB_PAGE = re.compile(r"^(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/")
_WEIGHTS = (".safetensors", ".gguf", INDEX_FILE)
_NEW_TOKEN = "Make a token with write access at https://huggingface.co/settings/tokens"


def publish(
    folder: str | Path,
    repo: str,
    private: bool = False,
    token: str | None = None,
    *,
    record: Record | None = None,
) -> str:
    """Returns the repository's address. No `token` takes this machine's login, and an empty one forbids that.

    `record` takes the place of the folder's own, for a result that was scored later.
    """
    folder, repo = typed_path(folder), repository_name(repo)
    record = record or read_record(folder)
    inspect_source(folder)  # Refuses weights that are missing or cut short.
    token = get_token() if token is None else unquote(token)
    if not token:
        raise QuantUIError(f"Publishing needs a Hub token. {_NEW_TOKEN}, then give it or run `hf auth login`.")
    if not re.fullmatch(r"[!-~]+", token):  # The HTTP library would quote it in its error.
        raise QuantUIError("The Hub token holds a space or a character that no token has. Copy it again.")
    api = HfApi(token=token)
    with _explained(repo):
        address = api.create_repo(repo, private=private or None, exist_ok=True)
        there = _replaceable_files(api, address.repo_id, private)
        files = shared_files(folder, record, _licence(api, record))
        stale = (name for name in there if name.endswith(_WEIGHTS) and name not in files)
        changes: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in files.items()]
        changes += map(CommitOperationDelete, stale)
        api.create_commit(address.repo_id, changes, commit_message="Publish a quantized model with QuantUI")
    return str(address)


def repository_name(typed: str) -> str:
    name = _HUB_PAGE.sub("", unquote(typed)).strip("/")
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise QuantUIError(
            f"{typed!r:.100} cannot name a repository. Write owner/name, in letters, digits, dots, dashes "
            "and underscores, with at most 96 in the name."
        ) from None
    return name


def shared_files(folder: Path, record: Record | None, licence: Licence | None = None) -> dict[str, Path | bytes]:
    """A result's files as others get them: nothing hidden, and a card and a record that name no local path."""
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files: dict[str, Path | bytes] = {name: path for name, path in found.items() if "/." not in f"/{name}"}
    if record:
        files[CARD_FILE] = standing_card(folder, record, licence).encode()
        files[RECORD_FILE] = record_text(shareable(record)).encode()
    return files


def _replaceable_files(api: HfApi, repo: str, private: bool) -> list[str]:
    info = api.model_info(repo)
    files = [file.rfilename for file in info.siblings or []]
    if private and not info.private:
        raise QuantUIError(f"{repo} already exists, and is public. Choose another name, or make it private on the Hub.")
    if RECORD_FILE not in files and set(files) - {".gitattributes", CARD_FILE}:
        raise QuantUIError(f"{repo} already holds files that QuantUI did not make. Choose another name.")
    return files


def _licence(api: HfApi, record: Record) -> Licence:
    if record.revision:
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):  # The original has no card, or is gone.
            return licence_in(Path(api.hf_hub_download(record.source, CARD_FILE, revision=record.revision)))
    return {}


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    again = "Publish again: nothing was committed, and files that arrived are not sent twice."
    try:
        yield
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 401:
            raise QuantUIError(f"The Hub does not accept the token. {_NEW_TOKEN}.") from error
        if status in (403, 404):
            raise QuantUIError(f"The token may not write to {repo}. Check the owner's name. {_NEW_TOKEN}.") from error
        raise QuantUIError(f"The Hub answered {status} ({error.server_message or 'no reason'}). {again}") from error
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        raise QuantUIError("The Hub cannot be reached. Check the connection, then publish again.") from error
    except (OSError, RuntimeError, ValueError) as error:  # How the client reports a file that did not go through.
        raise QuantUIError(f"The upload failed ({error}). {again}") from error
