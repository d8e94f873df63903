"""GPUs for a machine that has none, so that the CUDA path runs unchanged.

Tensors stay on the CPU but remember a device, and the rules of the real thing are enforced: no mixing of devices,
launches on the current device only, no waiting or copying during a capture, and a limit on memory. Triton's
interpreter runs the kernels. It says nothing of speed, of races or of the driver.
"""

import contextlib
import functools
import math
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from quantui.backends import registry as backends
from quantui.backends.cuda import batch, decoder, graphs, int4, linear, primitives, recurrence, sweep
from quantui.hardware.gpu import Gpu
from quantui.models.experts import _Reloaded
from quantui.planning import resources

aten, CPU = torch.ops.aten, torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero}


class PretendGpus:
    def __init__(self, *free_bytes, hollow=False, true_tiles=False):
        """`hollow` GPUs hold shapes but no values, so they can be as large as real ones.

        Tiles are made larger unless `true_tiles`, since the interpreter's time goes by the number of programs.
        """
        self.gpus = [Gpu(index, "Pretend", size, size) for index, size in enumerate(free_bytes or [80 * 10**9])]
        self.hollow, self.true_tiles, self.limit = hollow, true_tiles, 1 << 39
        self.used, self.peak, self.launches = Counter(), Counter(), Counter()
        self.operators = set()
        self.waits = self.replays = self.bytes_moved = 0
        self.current, self.ambient, self.capture = torch.device("cuda:0"), None, None
        self._homes = {}

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        for owner, name, value in self._stand_ins():
            self._stack.enter_context(mock.patch.object(owner, name, value))
        self._stack.enter_context(_Operators(self))
        self._stack.enter_context(_Functions(self))
        _forget_the_machine()
        return self

    def __exit__(self, *error):
        self._stack.close()
        _forget_the_machine()

    def home(self, tensor):
        with torch._C.DisableTorchFunction():
            return self._homes.get(tensor.untyped_storage()._cdata)

    def settle(self, tensor, device):
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key not in self._homes:
            if self.used[device] + size > self.limit:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._homes[key] = device
            self.used[device] += size
            self.peak[device] = max(self.peak[device], self.used[device])
            weakref.finalize(storage, lambda: self.used.subtract({self._homes.pop(key): size}))

    def wait(self, moving=0):
        assert not self.capture, "The host waited for the GPU during a capture."
        self.waits += 1
        self.bytes_moved += moving

    def _stand_ins(self):
        for module in (resources, backends, decoder):
            yield module, "probe_gpus", lambda: (self.gpus, "")
        yield torch.cuda, "device", lambda device: mock.patch.object(self, "current", device)
        yield torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=1)
        yield torch.cuda, "Stream", lambda device: device
        yield torch.cuda, "stream", lambda device: mock.patch.object(self, "current", device)
        yield torch.cuda, "synchronize", lambda device=None: self.wait()
        yield torch.cuda, "CUDAGraph", functools.partial(_Graph, self)
        yield torch.cuda, "Event", lambda enable_timing: SimpleNamespace(record=list, elapsed_time=lambda end: 1.0)
        yield torch, "Generator", _Generator
        yield _Reloaded, "backward", staticmethod(functools.partial(self._with_devices, _Reloaded.backward))
        yield torch, "_convert_weight_to_int4pack", _int4_pack
        yield torch, "_weight_int4pack_mm", _int4_product
        yield JITFunction, "run", lambda kernel, *arguments, **options: self._launch(kernel, arguments, options)
        if not self.true_tiles:
            yield batch, "_FEW_TOKENS", 2
            yield linear, "_VECTOR_ROWS", 512
            yield linear, "_matrix_tile", lambda *sizes: (512, 128, 1, 4, 1)
            yield recurrence, "_TILE_CHANNELS", 1024
            yield sweep, "_TILE_ELEMENTS", 1 << 19
        if not self.hollow:
            yield from [(graphs, "_TIMINGS", 1), (graphs, "FLUSH_BYTES", 4), (int4, "PROMPT_CHUNK", 6)]

    def _with_devices(self, function, *arguments):
        """torch runs a backward pass outside the mode that started it."""
        with _Functions(self):
            return function(*arguments)

    def _launch(self, kernel, arguments, options):
        tensors = list(_tensors(*arguments))
        assert {self.home(each) for each in tensors} == {self.current}, f"{kernel} is launched on the wrong device."
        assert all(each.is_contiguous() for each in tensors)
        self.launches[kernel.fn.__name__] += 1
        work = functools.partial(_interpret, kernel, arguments, options)
        if self.capture:
            self.capture.work.append(work)
        elif not self.hollow:
            with unwatched():
                work()


def _forget_the_machine():
    for cached in (backends._problem, primitives.multiprocessors):
        cached.cache_clear()


class _Functions(TorchFunctionMode):
    """Sees devices as Python names them, before torch would find that it has no CUDA."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    def __torch_function__(self, function, types, arguments=(), options=None):
        gpus, options = self.gpus, dict(options or {})
        homes = map(gpus.home, _tensors(*arguments, *options.values()))
        home = next(filter(None, homes), None)
        if function == Tensor.device.__get__:
            return home or function(*arguments)
        if function in (Tensor.to, Tensor.cpu):
            return self._move(function, home, *arguments, **options)
        assert not (home and function is Tensor.numpy), "NumPy cannot see a GPU's memory."
        if home and function is Tensor.tolist:
            return self._move(Tensor.cpu, home, *arguments).tolist()
        if home and function is torch.nn.functional.scaled_dot_product_attention:
            shared_in_float32 = options.get("enable_gqa") and arguments[0].dtype == torch.float32
            assert not shared_in_float32, "On a GPU, this would store every attention score."
            if gpus.hollow:
                return aten._scaled_dot_product_flash_attention_for_cpu(*arguments)[0]
        if (asked := options.get("device")) is not None and torch.device(asked).type == "cuda":
            home, options["device"] = torch.device(asked), "meta" if gpus.hollow else CPU
        gpus.ambient = home
        try:
            return function(*arguments, **options)
        finally:
            gpus.ambient = None

    def _move(self, function, home, tensor, *arguments, **options):
        named = [each for each in (*arguments, options.pop("device", None)) if isinstance(each, torch.device | str)]
        target = CPU if function is Tensor.cpu else torch.device(named[0]) if named else home or tensor.device
        arguments = [each for each in arguments if isinstance(each, torch.dtype)]
        if target == (home or tensor.device):
            return tensor.to(*arguments, **options) if arguments or options else tensor
        self.gpus.wait(tensor.nbytes)
        with _disable_current_modes():
            if self.gpus.hollow:
                result = torch.zeros_like(tensor, device=CPU if target == CPU else "meta")
            else:
                result = tensor.to(*arguments, **options | {"copy": True})
        if target != CPU:
            self.gpus.settle(result, target)
        return result


class _Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass included."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        gpus, options, kind = self.gpus, options or {}, operator.overloadpacket
        tensors = list(_tensors(*arguments, *options.values()))
        homes = [gpus.home(each) for each in tensors]
        home = next(filter(None, homes), None) if tensors else gpus.ambient
        if home is None:
            return operator(*arguments, **options)
        strays = [each for each, own in zip(tensors, homes, strict=True) if own != home and (own or each.ndim)]
        if kind is aten.copy_ and strays:
            gpus.wait(arguments[1].nbytes)
            return arguments[0] if gpus.hollow else operator(*arguments, **options)
        if strays:
            indices = kind in INDEXING and homes[0] and all(each.dtype == torch.int64 for each in strays)
            assert indices, f"{operator} is given tensors on {homes}."
        if kind in WAITING or strays:
            gpus.wait()
        if kind in WAITING and gpus.hollow:
            return True if kind is aten.equal or tensors[0].dtype == torch.bool else 0
        if kind is aten.empty and math.prod(arguments[0]) > gpus.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        gpus.operators.add(kind.__name__)
        result = operator(*arguments, **options)
        made = [each for each in _tensors(result) if gpus.home(each) is None]
        for each in made:
            gpus.settle(each, home)
        if gpus.capture:
            again = functools.partial(operator, *arguments, **options)
            gpus.capture.work.append(
                (lambda: list(map(Tensor.copy_, _tensors(result), _tensors(again())))) if made else again
            )
        return result


class _Graph:
    """Replays the same work on the same tensors with the same numbers, so whatever a capture bakes in shows."""

    def __init__(self, gpus):
        self.gpus, self.work = gpus, []

    def capture_begin(self, pool, capture_error_mode):
        self.gpus.capture = self

    def capture_end(self):
        self.gpus.capture = None

    def pool(self):
        return 0, 1

    def replay(self):
        self.gpus.replays += 1
        with unwatched():
            for work in self.work * (not self.gpus.hollow):
                work()


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def _tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def _int4_pack(pairs, inner_tiles):
    """With `_int4_product`, the contract of aten/src/ATen/native/cuda/int4mm.cu."""
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and 2 * pairs.shape[1] % (16 * inner_tiles) == 0
    return pairs.clone()


def _int4_product(inputs, pairs, group_size, grids):
    assert inputs.dtype == grids.dtype == torch.bfloat16 and inputs.is_contiguous() and grids.is_contiguous()
    assert grids.shape == (inputs.shape[1] // group_size, len(pairs), 2)
    if inputs.is_meta:
        return inputs.new_empty(len(inputs), len(pairs))
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs), -1, group_size)
    scales, offsets = grids.permute(2, 1, 0)[..., None].float()
    return (inputs.float() @ ((codes - 8.0) * scales + offsets).bfloat16().float().flatten(1).T).bfloat16()


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _interpret(kernel, arguments, options):
    """As TRITON_INTERPRET=1 would, had it been set before anything imported Triton."""
    with (
        mock.patch.object(JITFunction, "__call__", lambda inner, *a, **k: _interpreted(inner.fn).rewrite()(*a, **k)),
        mock.patch.multiple(
            interpreter.InterpreterBuilder,
            cast_impl=_cast,
            create_dot=_dot,
            binary_op=_binary,
            create_inline_asm=_assembly,
        ),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        _interpreted(kernel.fn).run(*arguments, **options)


def _cast(builder, source, wanted, own=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter keeps bf16 as bits. It truncates where a GPU rounds, and multiplies the bits as integers."""
    if tl.bfloat16 not in (source.dtype.scalar, wanted.scalar):
        return own(builder, source, wanted)
    values = torch.tensor(source.data)
    values = (
        values.view(torch.bfloat16).float() if wanted.scalar == tl.float32 else values.bfloat16().view(torch.uint16)
    )
    return interpreter.TensorHandle(values.numpy(), wanted.scalar)


def _binary(builder, left, right, operation, own=interpreter.InterpreterBuilder.binary_op):
    if left.dtype.scalar != tl.bfloat16:
        return own(builder, left, right, operation)
    wide = own(builder, _cast(builder, left, tl.float32), _cast(builder, right, tl.float32), operation)
    return _cast(builder, wide, tl.bfloat16)


def _assembly(builder, text, constraints, operands, *_):
    """What NVIDIA's manual says of the instructions in `primitives`."""
    if "dp2a" in text:
        *pairs, codes, sums = (np.ascontiguousarray(each.data[..., None]) for each in operands)
        products = np.concatenate(pairs, -1).view(np.int16).astype(np.int32) * codes.view(np.uint8)
        result = interpreter.TensorHandle(sums[..., 0] + products.sum(-1, dtype=np.int32), tl.int32)
    else:
        halves, shift = (each.data for each in operands)
        result = interpreter.TensorHandle((halves >> shift & 15 | 0x4300).astype(np.uint16), tl.bfloat16)
    return SimpleNamespace(get_result=lambda number: result)


def _dot(builder, left, right, *rest, own=interpreter.InterpreterBuilder.create_dot):
    return own(builder, _cast(builder, left, tl.float32), _cast(builder, right, tl.float32), *rest)


@contextlib.contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
