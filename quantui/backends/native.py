"""The native backends, where the engine runs whole decoder steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.decoder import MOST_DRAFTED, Logits, Step, check_steps
from quantui.backends.head import OutputHead
from quantui.backends.kernels import Kernels
from quantui.backends.library import native_library
from quantui.backends.network import NativeNetwork
from quantui.backends.prediction_layer import PredictionLayer
from quantui.backends.runner import NetworkRunner
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.formats.reader import Checkpoint
from quantui.models.graph import Graph, Norm
from quantui.models.graph_weights import GraphWeights
from quantui.models.registry import running_spec


class NativeDecoder:
    general_path = ""

    def __init__(
        self,
        checkpoint: Checkpoint,
        path: str,
        context: int,
        threads: int,
        on_step: OnStep,
        cache_bits: int = 16,
        caches_weights: bool = True,
    ) -> None:
        library, spec = native_library(), running_spec(checkpoint.source)
        if isinstance(library, str):
            raise QuantUIError(library)
        graph, steady = spec.graph, spec.steady_positions
        assert isinstance(graph, Graph)
        # A guess that crossed the steady positions would change the frequencies for the tokens before it.
        self.most_drafted = 0 if steady and context > steady else MOST_DRAFTED
        kernels, self._context, self._cap = Kernels(library, path, threads), context, graph.logit_cap
        packer = CachedPacker(checkpoint, Kernels(library, path, threads, borrow_threads=True), caches_weights)
        network_of = partial(
            NativeNetwork,
            checkpoint,
            packer=packer,
            kernels=kernels,
            context=context,
            steady_positions=steady,
            cache_bits=cache_bits,
        )
        network = network_of(graph, on_block=lambda done: on_step(done, spec.blocks + 1))
        self._kernels, self._network_of, self._prediction = kernels, network_of, spec.prediction_layer
        self._width = network.width
        self._layer: PredictionLayer | None = None
        self._runner, weights, norm = (
            NetworkRunner(network, kernels),
            GraphWeights(checkpoint),
            graph.nodes[-1].operation,
        )
        gains = weights.floats(norm.gains) if isinstance(norm, Norm) and norm.gains else torch.ones(network.width)
        bits = max(network.weights_by_bits, key=network.weights_by_bits.__getitem__, default=None)
        module = weights.stored.module(graph.head, spec.tied)
        self._head = OutputHead(checkpoint, packer, kernels, module, graph.head.shape, bits, gains)
        on_step(spec.blocks + 1, spec.blocks + 1)

    def open_prediction_layer(self) -> PredictionLayer | None:
        """If the model has one. Call it before any step, since it must follow them all."""
        if not (self._prediction and self.most_drafted):
            return None
        network = self._network_of(self._prediction, on_block=lambda _: None)
        self._layer = PredictionLayer(self._runner, NetworkRunner(network, self._kernels), self._head.logits)
        return self._layer

    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._head.vocab, self._width)
        return self._capped(self._head.logits(self._runner.run(steps)))

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        exact = self._head.rescore(row, tokens)
        return None if exact is None else self._capped(exact)

    def reusable(self, slot: int, position: int) -> int:
        return self._runner.slots[slot].reusable(position) if slot in self._runner.slots else 0

    def copy(self, source: int, target: int, position: int) -> None:
        self._runner.copy(source, target, position)
        if self._layer:
            self._layer.copy(source, target, position)

    def bookmark(self, slot: int) -> None:
        self._runner.slots[slot].bookmark()

    def release(self, slot: int) -> None:
        self._runner.slots.pop(slot, None)

    def _capped(self, logits: Logits) -> Logits:
        if self._cap:
            np.tanh(np.divide(logits, self._cap, out=logits), out=logits)
            logits *= self._cap
        return logits
