"""Calibrates the embeddings and the head.

An error in a row of either costs a sum of squared products: with the head's inputs, or with the gradients at the
embeddings' output. So each is rounded as a linear with those for inputs, and a table that is both has both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from quantui.calibration.activations import Activations
from quantui.core.scheme import FloatScheme, Scheme
from quantui.core.weights import QuantizedWeight
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize
from quantui.methods.trial import TRIAL_ROWS, Trial, hessian_of
from quantui.models.export import describe_model
from quantui.models.streamed import StreamedModel
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.table_writing import round_table
from quantui.planning.footprint import LOGIT_ROWS, windows_per_batch

Streams = Iterable[tuple[str, int, Tensor]]
"""As `Quantizer.export_streams` gives them."""

_OBSERVED_TOKENS = 4096


class Tables:
    def __init__(self, model: StreamedModel, sensitivities: Sensitivities) -> None:
        self._model, self._gradients = model, sensitivities.embedding_gradients
        self._inputs = sensitivities.file("tables")
        described = describe_model(model.checkpoint.source, model.spec)
        self._shapes, self._embeddings = described.tables, described.embeddings

    def trials(
        self, modules: Iterable[str], final: Activations, tested: Tensor, places: Sequence[int]
    ) -> Iterator[tuple[str, Trial]]:
        """For those of `modules` that are tables. It keeps their inputs for `round`.

        `final` is each window after the last block, the `tested` ones last, which have `places` in the backward pass.
        """
        model, linears = self._model, self._model.spec.linear_shapes()
        # The rows of tokens that occur, since those are the ones that matter.
        tokens = tested.clamp(min=0).unique()  # A picture's have none.
        tokens = tokens[:: max(1, len(tokens) // TRIAL_ROWS)]
        names = [name for name in modules if name not in linears]
        sides = self._observe(names, final, tested, places)
        for name in names:
            rows = model.checkpoint.rows(name, tokens % self._shapes[name][0]).to(model.device)
            if name in sides:
                fitted, held_out = sides[name]
                weights = rows.square().sum(1).mean().expand(len(held_out))
                yield name, Trial([rows], fitted, held_out, [weights])
            else:
                noise = torch.randn(tested.numel(), rows.shape[1], generator=torch.Generator().manual_seed(0))
                yield name, Trial([rows], None, noise.to(rows.device), [None])

    def observe_streams(self, modules: Collection[str], windows: Tensor, streams: Streams) -> None:
        """Keeps the inputs for `round` from a method's `streams` after the last block, where no trials were made."""
        if not modules:
            return
        count, batch = max(1, _OBSERVED_TOKENS // windows.shape[1]), windows_per_batch(windows.shape[1])
        early = {(name, number): own for name, number, own in streams if number * batch < count}
        first = min((name for name, _ in early), default=None)
        final = [window for key in sorted(early) if key[0] == first for window in early[key].split(1)]
        measured = len(self._gradients.shapes) if self._gradients.exists() else len(final)
        if places := range(min(measured, -(-len(final) // 2))):
            on_device = (window.to(self._model.device) for window in final[: 2 * len(places)])
            self._observe(modules, on_device, windows[: len(places)], places)

    def round(self, module: str, scheme: Scheme, effort: int) -> QuantizedWeight:
        """It is on the CPU."""
        calibrated = self._inputs.exists() and module in self._inputs.shapes and not isinstance(scheme, FloatScheme)
        factor = factorize(hessian_of(self._inputs[module]), scheme) if calibrated else None

        def round_rows(rows: Tensor) -> QuantizedWeight:
            rows = rows.to(self._model.device)
            return gptq(rows, factor, scheme, effort) if factor else round_to_nearest(rows, scheme)

        return round_table(self._model.checkpoint, module, round_rows)

    def _observe(
        self, modules: Collection[str], final: Iterable[Tensor], tested: Tensor, places: Sequence[int]
    ) -> dict[str, list[Tensor]]:
        """Each table's inputs, in two halves. One that is neither the head nor the tokens' embedding has none."""
        model, usual = self._model, (self._model.spec.vocab, self._model.spec.hidden)
        head, inputs = model.structure.head_module, defaultdict[str, list[tuple[Tensor, Tensor]]](list)
        embedding = next((name for name in self._embeddings if self._shapes.get(name) == usual), head)
        if head in modules and self._shapes[head][1] == model.spec.hidden:
            weighted = self._head_inputs(final)
            inputs[head].append((weighted[: -tested.numel()], weighted[-tested.numel() :]))
        if embedding in modules and self._shapes[embedding][1] == model.spec.hidden and self._gradients.exists():
            # Half of them stand for all in the trial, as the other half do in the Hessian.
            gradients = self._embedding_inputs(embedding, tested, places) * 2**0.5
            inputs[embedding].append((gradients[: len(gradients) // 2], gradients[len(gradients) // 2 :]))
        sides = {name: list(map(torch.cat, zip(*own, strict=True))) for name, own in inputs.items()}
        self._inputs.write_named((name, torch.cat(own)) for name, own in sides.items())
        return sides

    def _head_inputs(self, final: Iterable[Tensor]) -> Tensor:
        """Scaled by how far independent errors in the logits would move the distributions of a sample of them."""
        model = self._model
        normed = torch.cat([model.head_input(window)[0] for window in final])
        peaked = model.logits(normed[:: -(-len(normed) // LOGIT_ROWS)]).softmax(1).square_().sum(1)
        return normed.mul_(model.structure.logit_scale * (1 - peaked.mean()).clamp(min=1e-3).sqrt())

    def _embedding_inputs(self, module: str, tested: Tensor, places: Sequence[int]) -> Tensor:
        """The gradients at the table itself. Some families multiply its rows before the first block."""
        model, hidden = self._model, self._model.spec.hidden
        text = tested[:1].where(tested[:1] >= 0, tested.max().clamp(min=1))  # A picture's tokens are not in it.
        stored = model.checkpoint.rows(module, text).norm().clamp(min=1e-30)
        multiplier = float(model.embed(text)[..., :hidden].norm()) / float(stored)
        return multiplier * torch.cat([self._gradients[place][0, :, :hidden] for place in places])
