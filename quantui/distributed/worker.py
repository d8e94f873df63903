"""The Ray actor. It works on one thread, while others take in its mail."""

import gc
import math
import shutil
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from quantui.core.errors import QuantUIError
from quantui.core.paths import home
from quantui.core.process_group import SINGLE_PROCESS
from quantui.core.units import parse_size
from quantui.distributed.desk import Brief, Desk
from quantui.distributed.member import RayProcessGroup
from quantui.distributed.post import Mailbox, Parcel
from quantui.distributed.request import Request
from quantui.distributed.seats import Seat
from quantui.distributed.sources import code_digest
from quantui.hardware.cpu import choose_threads
from quantui.hardware.devices import FULL_GPU
from quantui.hardware.gpu import probe_gpus
from quantui.hardware.memory import Budget, available_memory
from quantui.pipeline.gpu_trial import passes_trial

MAIL_THREADS = {"mail": 4}
_SHARE_OF_FREE_MEMORY = 0.85
_RESULTS_AHEAD = 16
_mail = ray.method(concurrency_group="mail")


class Worker:
    def __init__(self) -> None:
        self._mailbox = Mailbox()
        self._desk: Desk | None = None
        self._folder = home() / "workers" / uuid.uuid4().hex
        self._lock = FileLock(self._folder.with_suffix(".lock"))

    def sit(self, seat: Seat, request: Request, code: str) -> None:
        if code != code_digest():
            raise QuantUIError("Another version of QuantUI is installed there. Install the same one on every machine.")
        self._threads = min(max(1, seat.cores), choose_threads(request.threads))
        self._device, vram = torch.device("cpu"), 0
        if seat.gpu:
            gpus, why_none = probe_gpus()  # Ray shows a worker its own GPU alone.
            if not gpus:
                raise QuantUIError(f"{why_none} Or choose the cpu device.")
            self._device, vram = torch.device(gpus[0].device), gpus[0].free_bytes
            passes_trial(self._device, required=True)
        limit = math.inf if request.max_memory is None else parse_size(request.max_memory)
        ram = min(limit, _SHARE_OF_FREE_MEMORY * available_memory() / seat.neighbours)
        self._room = Budget(int(ram), int(_SHARE_OF_FREE_MEMORY * vram))
        self._claim_folder()

    def join(self, rank: int, members: Sequence[Any], brief: Brief) -> None:
        """Drop whatever an earlier team left, and take a place in a new one."""
        self._desk = None
        gc.collect()
        shutil.rmtree(self._folder, ignore_errors=True)
        team = RayProcessGroup(rank, len(members), self._device, self._mailbox, partial(_send, members))
        with self._working():
            self._folder.mkdir(mode=0o700)
            self._desk = Desk(brief, team if team.size > 1 else SINGLE_PROCESS, self._folder, self._device, self._room)

    def work(self, task: str, arguments: Parcel) -> Parcel:
        with self._working():
            return Parcel.of(getattr(self._desk, task)(*arguments.open()))

    @ray.method(_generator_backpressure_num_objects=_RESULTS_AHEAD)
    def stream(self, task: str, arguments: Parcel) -> Iterator[Parcel]:
        with self._working():
            # Ray sends values into it, which only a generator takes.
            yield from (Parcel.of(result) for result in getattr(self._desk, task)(*arguments.open()))

    @_mail
    def deliver(self, label: Hashable, parcel: Parcel) -> None:
        self._mailbox.put(label, parcel)

    @_mail
    def leave(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.with_suffix(".lock").unlink(missing_ok=True)

    @contextmanager
    def _working(self) -> Iterator[None]:
        torch.set_num_threads(self._threads)
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            raise QuantUIError(FULL_GPU) from error
        except (OSError, SafetensorError) as error:
            raise QuantUIError(
                f"A file could not be written or read ({error}). Check that {home()} and the Hub's cache have "
                "free space and are writable."
            ) from error

    def _claim_folder(self) -> None:
        """A worker that is killed cannot tidy up, so the next one on its machine does."""
        workers = self._folder.parent
        try:
            workers.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise QuantUIError(f"{workers} cannot be written ({error.strerror}). Set QUANTUI_HOME there.") from error
        for folder in filter(lambda path: path.is_dir(), workers.iterdir()):
            with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
                shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink()


def _send(members: Sequence[Any], label: Hashable, parcels: Mapping[int, Parcel]) -> None:
    first, *rest = parcels.values()
    # A parcel that goes to all is stored once, and crosses to each machine once.
    shared = ray.put(first) if rest and all(parcel is first for parcel in rest) else None
    ray.get([members[rank].deliver.remote(label, shared or parcel) for rank, parcel in parcels.items()])
