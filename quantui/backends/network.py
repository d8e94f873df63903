"""Describes a graph to the native engine, packing its weights on the way."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from ctypes import Array, Structure, addressof, byref, c_int, pointer

import torch

from quantui.backends import operations as native
from quantui.backends.cached_packing import CachedPacker
from quantui.backends.footprint import PAGE_POSITIONS, PROMPT_CHUNK, ring_pages
from quantui.backends.head import read_table
from quantui.backends.kernels import Kernels
from quantui.backends.library import Matrix
from quantui.backends.native_weights import native_linear
from quantui.backends.operations import Kind, Operation, Rows
from quantui.backends.positions import rope_frequencies
from quantui.backends.slots import Memory
from quantui.backends.workspace import Workspace
from quantui.formats.reader import Checkpoint
from quantui.models import graph
from quantui.models.graph import Floats, Graph, Node, Weight
from quantui.models.graph_weights import GraphWeights
from quantui.models.sight import most_together

_CACHE_LINE = 64


class NativeNetwork:
    """It owns all that `described` points to, and loads any expert that was left for its first use."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: Graph,
        packer: CachedPacker,
        kernels: Kernels,
        *,
        context: int,
        steady_positions: int | None,
        cache_bits: int,
        on_block: Callable[[int], None],
    ) -> None:
        self.failure: BaseException | None = None
        self.weights_by_bits = Counter[int]()
        self.width = source.nodes[-1].width
        self.longest_pass = max(PROMPT_CHUNK, min(most_together(checkpoint.source), context))
        """The tokens of one sequence that its rings have room for."""
        self.input_width = next((node.width for node in source.nodes if isinstance(node.operation, graph.Input)), 0)
        self._checkpoint, self._packer, self._config = checkpoint, packer, checkpoint.model_config()
        self._weights, self._workspace = GraphWeights(checkpoint, native_linear), Workspace(source)
        self._context, self._lengths = context, (min(context, steady_positions or context), context)
        self._in_bytes = cache_bits == 8
        self._caches: dict[int, native.Cache] = {}
        self._settings: list[Structure] = []
        operations: list[Operation] = []
        for index, node in enumerate(source.nodes):
            if index == self._workspace.narrowing:
                narrowing = len(operations)
            if index and node.block > source.nodes[index - 1].block:
                on_block(node.block)
            operations += self._operations(index, node)
        carried = self._workspace.carried
        self.described = native.Network(
            (Operation * len(operations))(*operations),
            (Rows * len(carried))(*carried),
            len(operations),
            narrowing,
            len(carried),
            self._workspace.floats,
        )
        self.memory = self._lay_out(operations, kernels, steady_positions)

    def _operations(self, index: int, node: Node) -> Iterator[Operation]:
        output, inputs = self._workspace.whole(index), [*map(self._workspace.rows, node.inputs)]
        if not isinstance(node.operation, graph.HeadLinears):
            kind = Kind[type(node.operation).__name__.upper()]
            yield self._operation(kind, output, inputs, self._settings_for(index, node))
            return
        weight = node.operation.weight
        assert weight.part
        heads, read = (
            weight.part.repeats,
            functools.cache(functools.partial(self._weights.head_linears, node.operation)),
        )
        for head in range(heads):
            own_output, own_input = _head_of(output, head, heads), _head_of(inputs[0], head, heads)
            shape = own_output.width, own_input.width
            matrix = self._packer.named(f"{_key(weight)} {head}", shape, lambda head=head: (read()[head], None))  # type: ignore[misc]
            yield self._operation(Kind.LINEAR, own_output, [own_input], native.Linear(matrix, head < heads - 1))

    def _operation(self, kind: Kind, output: Rows, inputs: list[Rows], settings: Structure) -> Operation:
        self._settings.append(settings)
        return Operation(kind, output, (Rows * 5)(*inputs), addressof(settings))

    def _settings_for(self, index: int, node: Node) -> Structure:
        keep, values = self._packer.floats, self._weights.floats
        match node.operation:
            case graph.Lookup(table, picture_factor, picture_row):
                rows = read_table(self._checkpoint, self._packer, self._weights.stored.module(table), table.shape)
                return native.Lookup(pointer(rows), picture_factor, picture_row)
            case graph.Turns(layer_type, axes):
                tables = [rope_frequencies(self._config, node.width, length, layer_type) for length in self._lengths]
                frequencies, factors = zip(*tables, strict=True)
                return native.Turns(
                    tuple(map(keep, frequencies)), factors, (c_int * len(axes))(*axes) if axes else None
                )
            case graph.Norm(size, epsilon, gains, factor):
                return native.Norm(keep((values(gains) if gains else torch.ones(size)) * factor), size, epsilon)
            case graph.Scale(gains):
                return native.Scale(self._floats(gains), *gains.shape)
            case graph.Sum(factors):
                return native.Sum(factors)
            case graph.Gate(activation):
                return native.Activation(*activation)
            case graph.Rotate(head_dim, neighbours):
                return native.Rotate(head_dim, neighbours)
            case graph.Join(runs):
                return native.Join(runs)
            case graph.Route(_, sigmoid, normalized, epsilon, factor, bias, gains, groups, kept_groups):
                vectors = self._floats(bias), self._floats(gains)
                return native.Route(*vectors, groups, kept_groups, epsilon, factor, sigmoid, normalized)
            case graph.Linear(weight):
                return native.Linear(self._matrix(weight), self._workspace.with_next[index])
            case graph.Mlp(gate, up, down, activation):
                mlp = native.Mlp(*map(self._matrix, (gate, up, down)))
                return native.Experts(mlps=pointer(mlp), count=1, activation=native.Activation(*activation))
            case graph.Experts() as experts:
                return self._experts(experts, node.width)
            case graph.Remember(heads, key_dim, value_dim, window):
                form = native.PageFormat(key_dim, value_dim, len(node.inputs) == 1, self._in_bytes)
                ring = ring_pages(window, self._context, self.longest_pass)
                self._caches[index] = native.Cache(0, 0, form, heads, window, ring)
                return self._caches[index]
            case graph.Attend(scale, sinks, sees_ahead):
                return native.Attend(pointer(self._caches[node.inputs[1].node]), self._floats(sinks), scale, sees_ahead)
            case graph.Convolve(taps, bias, curve):
                by_tap = keep(values(taps)[:, 0].T)
                return native.Convolve(by_tap, self._floats(bias), 0, taps.shape[-1], native.Activation(curve))
            case graph.Recur(key_heads, log_decays, step_bias):
                return native.Recur(keep(-values(log_decays).exp()), self._floats(step_bias), 0, key_heads)
            case graph.Input():
                return native.Input()
        raise NotImplementedError(node.operation)

    def _floats(self, floats: Floats | None) -> int | None:
        return self._packer.floats(self._weights.floats(floats)) if floats else None

    def _matrix(self, weight: Weight) -> Matrix:
        matrix = self._packer.named(_key(weight), weight.shape, functools.partial(self._weights.linear, weight))
        self._count(matrix)
        return matrix

    def _experts(self, experts: graph.Experts, hidden: int) -> native.Experts:
        mlps = (native.Mlp * experts.number)()
        for number in range(experts.number if self._packer.fits else 1):
            self._load_expert(experts, hidden, mlps, number)
        self._count(mlps[0].up, 3 * experts.number)

        def load_in_pass(number: int) -> None:
            try:
                self._load_expert(experts, hidden, mlps, number)
            except BaseException as error:  # It cannot cross native code, which gives up the pass instead.
                self.failure = error

        load = native.LoadExpert() if self._packer.fits else native.LoadExpert(load_in_pass)
        return native.Experts(mlps, load, experts.number, native.Activation(*experts.activation))

    def _load_expert(self, experts: graph.Experts, hidden: int, mlps: "Array[native.Mlp]", number: int) -> None:
        mlps[number] = native.Mlp(
            *(
                self._packer.named(own.linear.module, own.linear.shape, functools.partial(self._weights.expert, own))
                for own in self._weights.stored.expert(experts, hidden, number)
            )
        )

    def _count(self, matrix: Matrix, copies: int = 1) -> None:
        if matrix.bits:
            self.weights_by_bits[matrix.bits] += copies * matrix.rows * matrix.columns

    def _lay_out(self, operations: list[Operation], kernels: Kernels, steady_positions: int | None) -> Memory:
        """Gives each operation its place in a sequence's memory."""
        page = state = 0
        for operation, settings in zip(operations, self._settings, strict=True):
            size = kernels.library.quantui_kept_bytes(byref(operation))
            if isinstance(settings, native.Cache) and not settings.ring:
                settings.offset, page = page, page + size
            elif isinstance(settings, native.Cache):
                settings.offset, settings.page_stride, state = state, size, state + size * settings.ring
            elif size:
                settings.offset, state = state, state + size + -size % _CACHE_LINE
        for cache in self._caches.values():
            cache.page_stride = cache.page_stride or page
        spare = [own.ring * PAGE_POSITIONS - own.window for own in self._caches.values() if own.ring]
        recurrent = any(operation.kind in (Kind.CONVOLVE, Kind.RECUR) for operation in operations)
        pages = -(-self._context // PAGE_POSITIONS)
        return Memory(pages * page, state, min(spare, default=self._context), recurrent, steady_positions, page)


def _key(weight: Weight) -> str:
    return f"{weight.module} {tuple(weight.part)}" if weight.part else weight.module


def _head_of(rows: Rows, head: int, heads: int) -> Rows:
    width = rows.width // heads
    return Rows(rows.start, rows.stride, rows.offset + head * width, width)
