"""The native backends, where the engine runs whole decoder steps."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.decoder import MOST_DRAFTED, Logits, Step, check_steps
from quantui.backends.kernels import Kernels
from quantui.backends.library import Element, Segment, Table, native_library
from quantui.backends.network import NetworkReader
from quantui.backends.pages import Pages
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.formats.reader import Checkpoint


class NativeDecoder:
    most_drafted, general_path = MOST_DRAFTED, ""

    def __init__(self, checkpoint: Checkpoint, path: str, context: int, threads: int, on_step: OnStep) -> None:
        library = native_library()
        if isinstance(library, str):
            raise QuantUIError(library)
        self._kernels, self._context = Kernels(library, path, threads), context
        packer = CachedPacker(checkpoint, Kernels(library, path, threads, borrow_threads=True))
        self._reader = NetworkReader(checkpoint, packer)
        self._network, self._head = self._reader.read(context, self._kernels, on_step)
        new_cache = partial(Pages, library.quantui_cache_bytes(self._network, context))
        self._caches = defaultdict(new_cache, {0: new_cache()})

    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._head.vocab)
        tokens = [token for step in steps for token in step.tokens]
        segments = (Segment * len(steps))(
            *(Segment(self._caches[step.slot].address, step.position, len(step.tokens), step.outputs) for step in steps)
        )
        states = np.empty((sum(step.outputs for step in steps), self._network.hidden), np.float32)
        if self._reader.embed and tokens:
            rows = self._reader.embed(tokens).contiguous()
            self._network.embeddings = Table(data=rows.data_ptr(), element=Element.FLOAT32)
            tokens = list(range(len(tokens)))
        ids = (ctypes.c_int * len(tokens))(*tokens)
        try:
            self._kernels.call("decode", self._network, segments, len(segments), ids, states.ctypes.data)
        except QuantUIError:
            failure, self._reader.failure = self._reader.failure, None
            if failure:
                raise failure from None
            raise
        return self._head.logits(states)

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        return self._head.rescore(row, tokens)

    def reusable(self, slot: int, position: int) -> int:
        return position

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)
