"""The Hugging Face Hub: headers without weights, downloads with progress, and its errors in plain words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils import httpx, tqdm

from quantui.checkpoint.headers import TensorInfo
from quantui.errors import QuantUIError
from quantui.progress import OnStep

_UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class HubUnreachableError(QuantUIError):
    """Told apart because a model that is already downloaded can do without the Hub."""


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
        return Path(hf_hub_download(name, "config.json", revision=revision, tqdm_class=_quiet_bar())).parent


def remote_headers(name: str, commit: str) -> dict[str, TensorInfo]:
    with _explained(name):
        try:
            shards = HfApi().get_safetensors_metadata(name, revision=commit).files_metadata
        except errors.NotASafetensorsRepoError:
            return {}
    return {
        tensor: TensorInfo(info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0], file)
        for file, shard in shards.items()
        for tensor, info in shard.tensors.items()
    }


def list_files(name: str, commit: str) -> list[str]:
    with _explained(name):
        return [file.rfilename for file in HfApi().model_info(name, revision=commit).siblings or []]


def download(name: str, commit: str, files: list[str], total_bytes: int, on_step: OnStep) -> None:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        on_step(min(done, total_bytes), total_bytes)

    with _explained(name):
        for file in files:
            hf_hub_download(name, file, revision=commit, tqdm_class=_quiet_bar(advance))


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
