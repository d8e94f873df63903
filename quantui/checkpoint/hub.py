"""The Hugging Face Hub: headers without weights, downloads with progress, and its errors in plain words."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils import httpx, tqdm

from quantui.checkpoint.headers import TensorInfo
from quantui.errors import QuantUIError
from quantui.paths import unquote
from quantui.progress import OnStep

_UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_TIMEOUT_SECONDS = 20
_TOKEN: ContextVar[str | bool | None] = ContextVar("hub_token", default=None)


class HubUnreachableError(QuantUIError):
    """Told apart because a model that is already downloaded can do without the Hub."""


@dataclass(frozen=True)
class Found:
    name: str
    downloads: int
    parameters: int | None
    gated: bool


@contextmanager
def using_token(token: str | None) -> Iterator[None]:
    """Within this block and this thread, the Hub is asked with `token`.

    An empty one asks anonymously, and None as whoever is logged in on this machine.
    """
    typed = None if token is None else unquote(token)
    # The HTTP client would quote a malformed header in its error.
    if typed and not re.fullmatch(r"[!-~]{1,4096}", typed):
        raise QuantUIError("That is not a Hub token. Copy one from https://huggingface.co/settings/tokens.")
    previous = _TOKEN.set(False if typed == "" else typed)
    try:
        yield
    finally:
        _TOKEN.reset(previous)


def current_token() -> str | bool | None:
    """As the `token` argument of the Hub client and of `datasets`."""
    return _TOKEN.get()


def search_models(query: str, limit: int = 12) -> list[Found]:
    """The most downloaded text generators whose names hold the query."""
    try:
        models = HfApi(token=current_token()).list_models(
            search=unquote(query),
            pipeline_tag="text-generation",
            sort="downloads",
            limit=limit,
            expand=["downloads", "gated", "safetensors"],
        )
        return [
            Found(each.id, each.downloads or 0, each.safetensors.total if each.safetensors else None, bool(each.gated))
            for each in models
        ]
    except (errors.HfHubHTTPError, *_UNREACHABLE) as error:
        raise HubUnreachableError("The Hub cannot be searched. Type the model's whole name, or a folder.") from error


@contextmanager
def _explained(name: str) -> Iterator[None]:
    not_found = (
        f"{name!r} is neither a folder here nor a model that the Hub lets you read. "
        f"Check the spelling (owner/model); if the model is private, {_LOG_IN}."
    )
    try:
        yield
    except errors.GatedRepoError as error:
        raise QuantUIError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise QuantUIError(f"{name} has no such revision. Give one of its branches, tags or commits.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise QuantUIError(
            f"{name} lacks a file that a transformers model needs, such as config.json. "
            "Choose the original model, not a GGUF, ONNX or adapter copy."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise QuantUIError(not_found) from error
    except errors.SafetensorsParsingError as error:
        raise QuantUIError(f"The weights of {name} are damaged on the Hub. Choose another revision.") from error
    except (errors.HfHubHTTPError, *_UNREACHABLE) as error:
        # A refused download surfaces as a cache miss, with the refusal as its cause.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise QuantUIError(not_found) from error
        raise HubUnreachableError(
            f"The Hub cannot be reached, and {name} is not downloaded yet. Check the connection, or give a folder."
        ) from error


def download_config(name: str, revision: str | None) -> Path:
    """Fetch config.json alone. Returns its folder in the cache, which is named after the commit."""
    with _explained(name):
        token = current_token()
        if token is not None:  # The cache is shared, and would answer for a model that only another token may read.
            HfApi(token=token).auth_check(name)
        return Path(
            hf_hub_download(name, "config.json", revision=revision, token=token, tqdm_class=_quiet_bar())
        ).parent


def remote_headers(name: str, commit: str) -> dict[str, TensorInfo]:
    with _explained(name):
        try:
            shards = HfApi(token=current_token()).get_safetensors_metadata(name, revision=commit).files_metadata
        except errors.NotASafetensorsRepoError:
            return {}
    return {
        tensor: TensorInfo(info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0], file)
        for file, shard in shards.items()
        for tensor, info in shard.tensors.items()
    }


def list_files(name: str, commit: str) -> list[str]:
    with _explained(name):
        info = HfApi(token=current_token()).model_info(name, revision=commit, timeout=_TIMEOUT_SECONDS)
    return [file.rfilename for file in info.siblings or []]


def download(name: str, commit: str, files: list[str], total_bytes: int, on_step: OnStep) -> None:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        on_step(min(done, total_bytes), total_bytes)

    with _explained(name):
        for file in files:
            hf_hub_download(name, file, revision=commit, token=current_token(), tqdm_class=_quiet_bar(advance))


def _quiet_bar(advance: Callable[[int], None] = lambda count: None) -> type[tqdm]:
    """A stand-in for the Hub client's progress bar that prints nothing and reports the bytes received."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, count: int) -> None:
            """Without this, a Xet download opens a second bar for the same bytes."""

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            """Goes with `update_transfer`."""

    return Bar
