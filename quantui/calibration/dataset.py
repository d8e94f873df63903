"""Datasets on the Hub or in a folder, streamed so that only the rows used are read."""

import re
from pathlib import Path

from quantui.calibration.columns import Rows
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.sources.hub import current_token

_HUB_TIMEOUT_SECONDS = 20
_PLAIN_PATH = re.compile(r"(?!.*\.\.)[^/\\:][^\\:]*")


def require_on_hub(name: str, purpose: str) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    api = HfApi(token=current_token())
    not_here = f"There is no {purpose} file or folder at {Path(name).absolute()}"
    log_in = remedy(command="run `hf auth login` or set HF_TOKEN", page="give a token in the Model step of Quantize")
    try:
        if api.dataset_info(name, timeout=_HUB_TIMEOUT_SECONDS, expand=["gated"]).gated:
            api.auth_check(name, repo_type="dataset")
    except GatedRepoError as error:
        raise QuantUIError(f"The dataset {name} is gated. Accept its terms on its Hub page, then {log_in}.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise QuantUIError(
            f"{not_here}, and the Hub shows no dataset {name}. Check the spelling; for a private one, {log_in}."
        ) from error
    except Exception as error:  # the Hub's errors and its HTTP client's share no other base
        raise QuantUIError(
            f"{not_here}, and the Hub could not be asked for a dataset of that name ({_brief(error)}). "
            "Check the path or the connection, or leave the source out to use the built-in text."
        ) from error


def stream_rows(name: str, config: str | None, split: str | None, file: str | None, on_hub: bool) -> Rows:
    import datasets

    try:
        address = f"hf://datasets/{name}" if on_hub else name  # Or a folder of that name would be read.
        if file and not _PLAIN_PATH.fullmatch(file):
            raise QuantUIError(f"{file!r:.200} is not a file inside the dataset {name}. Give its path in there.")
        splits = datasets.load_dataset(address, config, data_files=file, streaming=True, token=current_token())
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise QuantUIError(
                f"The dataset {name} has no split {split!r}. Its splits are {', '.join(splits)}. "
                "Choose one by adding ,split=NAME after the source."
            )
        for number, row in enumerate(splits[split], start=1):
            yield f"{name}, row {number} of {split},", row
    except QuantUIError:
        raise
    except Exception as error:  # datasets passes on the errors of every format's reader and of the network
        raise QuantUIError(
            f"The dataset {name} cannot be read: {_brief(error)}. "
            "Check its files and the connection; to choose a part of it, add ,config=NAME or ,file=PATH after its name."
        ) from error


def _brief(error: Exception) -> str:
    text = str(error).partition("Example of usage")[0]  # that example is Python, not our syntax
    return " ".join(text.split()).rstrip(".")[:600] or type(error).__name__
