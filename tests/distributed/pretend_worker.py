"""A worker on a pretend GPU. Ray hands out GPUs by count alone, so its part is real."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import transformers.generation.utils  # noqa: F401 - its annotations need torch.cuda's real classes.

from quantui.core.paths import home
from quantui.distributed.worker import RayWorker
from tests.cuda.pretend import PretendGpus


class PretendWorker(RayWorker):
    def start(self, *arguments):
        self._gpus = PretendGpus()
        with (
            patch("quantui.distributed.worker.probe_gpus", lambda: (self._gpus.gpus, "")),
            patch("quantui.distributed.worker.passes_trial"),
        ):
            super().start(*arguments)

    @contextmanager
    def _working(self):
        # Triton's interpreter is slow, and its kernel has tests of its own.
        with super()._working(), self._gpus, patch("quantui.methods.gptq.fused_kernel", lambda *arguments: None):
            yield
        if self._gpus.peak[self._device]:
            (home() / f"used-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
