"""Compiles whatever the code launches, for a GPU that is not here, through Triton's own launch path."""

import re
import subprocess
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from tests.cuda.pretend import PretendGpus, unwatched

RUN = jit.JITFunction.run


class Compiler(PretendGpus):
    def __init__(self, capability):
        super().__init__(hollow=True, true_tiles=True)
        self.kernels = []
        self._driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

    def _launch(self, kernel, arguments, options):
        with unwatched(), mock.patch.object(jit, "driver", SimpleNamespace(active=self._driver)):
            self.kernels.append(RUN(kernel, *arguments, **options | {"warmup": True}))


def machine_code(kernel, folder):
    """Its instructions in order, and the resources that it takes."""
    (file := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    text = subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file], text=True, env=_path(), stderr=subprocess.DEVNULL
    )
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*)", text)
    return Counter(instructions), {name: int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", text)}


def _path():
    return {"NVDISASM_PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
