"""Calibrates the embeddings and the head.

An error in a row of either costs a sum of squared products: with the head's inputs, or with the gradients at the
embeddings' output. So each is rounded as a linear with those for inputs, and a table that is both has both.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from quantui.calibration.activations import Activations
from quantui.core.scheme import Scheme
from quantui.core.weights import QuantizedWeight
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize
from quantui.methods.trial import TRIAL_ROWS, Trial, hessian_of
from quantui.models.streamed import HEAD_SLICE_ELEMENTS, StreamedModel
from quantui.pipeline.sensitivity import Sensitivities
from quantui.planning.footprint import LOGIT_ROWS


class Tables:
    def __init__(self, model: StreamedModel, sensitivities: Sensitivities) -> None:
        self._model, self._gradients = model, sensitivities.embedding_gradients
        self._inputs = sensitivities.file("tables")

    def trials(
        self, modules: Iterable[str], final: Activations, tested: Tensor, places: Sequence[int]
    ) -> Iterator[tuple[str, Trial]]:
        """For those of `modules` that are tables. It keeps their inputs for `round`.

        `final` is each window after the last block, the `tested` ones last, which have `places` in the backward pass.
        """
        model, linears = self._model, self._model.spec.linear_shapes()
        # The rows of tokens that occur, since those are the ones that matter.
        tokens = tested.unique()[:: max(1, len(tested.unique()) // TRIAL_ROWS)]
        samples = {
            name: model.checkpoint.rows(name, tokens).to(model.device) for name in modules if name not in linears
        }
        alike = [name for name, rows in samples.items() if rows.shape[1] == model.spec.hidden]
        head = model.structure.head_module if model.structure.head_module in alike else next(iter(alike), None)
        embedding = next((name for name in alike if name != head), head)
        inputs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in samples}
        if head:
            weighted = self._head_inputs(final)
            inputs[head].append((weighted[: -tested.numel()], weighted[-tested.numel() :]))
        if embedding and self._gradients.exists():
            # Half of them stand for all in the trial, as the other half do in the Hessian.
            gradients = self._embedding_inputs(embedding, tested, places) * 2**0.5
            inputs[embedding].append((gradients[: len(gradients) // 2], gradients[len(gradients) // 2 :]))
        sides = {name: list(map(torch.cat, zip(*own, strict=True))) for name, own in inputs.items() if own}
        self._inputs.write_named((name, torch.cat(own)) for name, own in sides.items())
        for name, rows in samples.items():
            if name in sides:
                fitted, held_out = sides[name]
                weights = rows.square().sum(1).mean().expand(len(held_out))
                yield name, Trial([rows], fitted, held_out, [weights])
            else:
                noise = torch.randn(tested.numel(), rows.shape[1], generator=torch.Generator().manual_seed(0))
                yield name, Trial([rows], None, noise.to(rows.device), [None])

    def round(self, module: str, shape: tuple[int, int], scheme: Scheme, effort: int) -> QuantizedWeight:
        """Some rows at a time. It is on the CPU."""
        model, parts, step = self._model, [], max(1, HEAD_SLICE_ELEMENTS // shape[1])
        factor = factorize(hessian_of(self._inputs[module]), scheme) if module in self._inputs.shapes else None
        for first in range(0, shape[0], step):
            rows = model.checkpoint.rows(module, slice(first, min(first + step, shape[0]))).to(model.device)
            rounded = gptq(rows, factor, scheme, effort) if factor else round_to_nearest(rows, scheme)
            parts.append(rounded.to(torch.device("cpu")))
        return QuantizedWeight.stack_rows(parts)

    def _head_inputs(self, final: Activations) -> Tensor:
        """Scaled by how far independent errors in the logits would move the distributions of a sample of them."""
        model = self._model
        normed = torch.cat([model.head_input(window)[0] for window in final])
        peaked = model.logits(normed[:: -(-len(normed) // LOGIT_ROWS)]).softmax(1).square_().sum(1)
        return normed.mul_(model.structure.logit_scale * (1 - peaked.mean()).clamp(min=1e-3).sqrt())

    def _embedding_inputs(self, module: str, tested: Tensor, places: Sequence[int]) -> Tensor:
        """The gradients at the table itself. Some families multiply its rows before the first block."""
        model, hidden = self._model, self._model.spec.hidden
        stored = model.checkpoint.rows(module, tested[:1]).norm().clamp(min=1e-30)
        multiplier = float(model.embed(tested[:1])[..., :hidden].norm()) / float(stored)
        return multiplier * torch.cat([self._gradients[place][0, :, :hidden] for place in places])
