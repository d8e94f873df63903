"""One instruction-set path with its threads, and the memory of the matrices packed for it."""

import contextlib
import ctypes
import mmap
import weakref

import torch
from torch import Tensor

from quantui.errors import QuantUIError
from quantui.runtime.library import Element, Matrix, Table
from quantui.scheme import GROUP_SIZES, Scheme
from quantui.weights import QuantizedWeight

_ELEMENTS = {torch.float16: Element.FLOAT16, torch.bfloat16: Element.BFLOAT16, torch.float32: Element.FLOAT32}
_ARENA_BYTES = 256 << 20
_OUT_OF_MEMORY = "There is not enough memory to run the model. Use a shorter context or a smaller model."


class Engine:
    """Native code trusts every pointer and size, so they are checked here, and live as long as the engine."""

    def __init__(self, library: ctypes.CDLL, path: str, threads: int) -> None:
        self.library = library
        self._handle = library.quantui_open(path.encode(), threads)
        if not self._handle:
            raise QuantUIError(f"The {path} backend could not start {threads} threads. Use fewer threads.")
        # Not at exit, when a daemon thread may still be inside the engine.
        weakref.finalize(self, library.quantui_close, self._handle).atexit = False
        self._kept: list[object] = []
        self._next = self._free = 0

    def call(self, function: str, *arguments: object) -> None:
        if not getattr(self.library, f"quantui_{function}")(self._handle, *arguments):
            raise QuantUIError(_OUT_OF_MEMORY)

    def reserve(self, size: int, *, huge_pages: bool = False) -> int:
        """The address of `size` zero bytes, which take up memory only once they are written."""
        try:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise QuantUIError(_OUT_OF_MEMORY) from error
        if huge_pages:
            with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
                memory.madvise(mmap.MADV_HUGEPAGE)
        self._kept.append(memory)
        return ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def floats(self, vector: Tensor) -> int:
        """The address of a float32 copy of `vector`."""
        copy = vector.to(torch.float32, copy=True).contiguous()
        self._kept.append(copy)
        return copy.data_ptr()

    def table(self, rows: Tensor) -> Table:
        """`rows` where they lie, so that only those in use are read from a mapped file."""
        rows = _plain(rows)
        self._kept.append(rows)
        return Table(rows.data_ptr(), _ELEMENTS[rows.dtype])

    def pack(self, weight: QuantizedWeight | Tensor, bias: Tensor | None = None) -> Matrix:
        """`weight` in the kernels' layout, with every value kept exactly."""
        rows, columns = weight.shape
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"A bias of shape {list(bias.shape)} does not suit {rows} rows.")
        matrix = Matrix(rows=rows, columns=columns, bias=None if bias is None else self.floats(bias))
        if isinstance(weight, QuantizedWeight):
            self._pack_codes(matrix, weight)
        else:
            weight = _plain(weight)
            matrix.element = _ELEMENTS[weight.dtype]
            self._pack_floats(matrix, weight)
        return matrix

    def pack_rounded(self, weight: Tensor, scheme: Scheme) -> Matrix:
        """`weight` rounded to a symmetric grid of 4 or 8 bits."""
        rows, columns = weight.shape
        if columns % scheme.group_size:
            raise ValueError(f"Groups of {scheme.group_size} do not divide {columns} columns.")
        matrix = Matrix(element=_code_element(scheme), rows=rows, columns=columns, group=scheme.group_size)
        self._pack_floats(matrix, _plain(weight))
        return matrix

    def linear(self, matrix: Matrix, inputs: Tensor) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""
        if inputs.shape[1:] != (matrix.columns,):
            raise ValueError(f"Inputs of shape {list(inputs.shape)} do not suit {matrix.columns} columns.")
        inputs = inputs.float().contiguous()
        outputs = inputs.new_empty(len(inputs), matrix.rows)
        self.call("linear", matrix, inputs.data_ptr(), len(inputs), outputs.data_ptr())
        return outputs

    def _pack_codes(self, matrix: Matrix, weight: QuantizedWeight) -> None:
        _require_consistent(weight)
        words, scales = weight.packed.contiguous(), weight.scales.float().contiguous()
        zeros = None if weight.zeros is None else weight.zeros.contiguous()
        matrix.element, matrix.group = _code_element(weight.scheme), weight.scheme.group_size
        matrix.has_zeros = zeros is not None
        matrix.wide_scales = not torch.equal(scales.half().float(), scales)
        self._place(matrix)
        zeros_address = None if zeros is None else zeros.data_ptr()
        self.call("pack_codes", matrix, words.data_ptr(), weight.scheme.bits, scales.data_ptr(), zeros_address)

    def _pack_floats(self, matrix: Matrix, weight: Tensor) -> None:
        self._place(matrix)
        self.call("pack_floats", matrix, Table(weight.data_ptr(), _ELEMENTS[weight.dtype]))

    def _place(self, matrix: Matrix) -> None:
        """Matrices lie end to end, so that they share huge pages and each one's prefetching runs into the next."""
        size = self.library.quantui_matrix_bytes(matrix)
        if size > self._free:
            self._free = max(size, _ARENA_BYTES)
            self._next = self.reserve(self._free, huge_pages=True)
        matrix.data = self._next
        self._next += size
        self._free -= size


def _plain(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in _ELEMENTS else tensor.float()).contiguous()


def _code_element(scheme: Scheme) -> Element:
    if not 2 <= scheme.bits <= 8 or scheme.group_size not in GROUP_SIZES:
        raise QuantUIError(f"The native kernels cannot run weights that are {scheme}. Choose the torch backend.")
    return Element.INT8 if scheme.bits > 4 else Element.INT4


def _require_consistent(weight: QuantizedWeight) -> None:
    rows, columns = weight.shape
    codes_fit = (weight.packed.dtype, weight.packed.shape) == (torch.int32, (rows, columns * weight.scheme.bits // 32))
    zeros_fit = weight.zeros is None or (weight.zeros.dtype, weight.zeros.shape) == (torch.uint8, weight.scales.shape)
    if not (codes_fit and zeros_fit):
        raise QuantUIError("A layer's codes, scales and zero points differ in shape. Quantize the model again.")
