"""The models that a server offers: the one that it was started with, or the app's results."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from quantui.core.errors import QuantUIError
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.pool import ModelPool
from quantui.engine.worker import Client, ModelOptions, ModelWorker
from quantui.jobs.results import find_result, list_models
from quantui.jobs.sharing import API_CLIENT
from quantui.server.errors import ApiError

_SERVE_CLIENT = Client("serve", memory_remedy="Close other programs, or serve the model with a shorter --context.")
_FITTED_CONTEXTS = WeakKeyDictionary[ModelWorker, int]()


class ServedModel(NamedTuple):
    """With what `ModelPool.use` takes."""

    name: str
    options: ModelOptions
    client: Client
    version: str = ""


def context_of(pool: ModelPool, worker: ModelWorker, options: ModelOptions) -> int:
    """Of a loaded worker. Where memory decides, all its slots could fill it, and it stays as a client first saw it."""
    loaded = worker.loaded.result()
    if options.context != AUTO_CONTEXT:
        return min(options.context, loaded.context)
    if worker not in _FITTED_CONTEXTS:
        _FITTED_CONTEXTS.setdefault(worker, min(pool.affordable_context([worker], loaded.slots), loaded.context))
    return _FITTED_CONTEXTS[worker]


def no_such_model(name: str) -> ApiError:
    cause = f"There is no model named {name!r:.200}" if name else "The request names no model"
    return ApiError(404, f"{cause}. GET /v1/models lists them.", "model_not_found", "model")


@dataclass
class OneModel:
    """Answers to any name, since many tools have one built in."""

    pool: ModelPool
    name: str
    options: ModelOptions
    created: float = field(default_factory=time.time)

    def offers(self) -> dict[str, float]:
        """When each model was made, by its name."""
        return {self.name: self.created}

    def find(self, name: str) -> ServedModel:
        return ServedModel(self.name, self.options, _SERVE_CLIENT)

    def ready(self) -> bool:
        """Asking moves a model whose process died towards loading again, since a balancer would send it no request."""
        with suppress(QuantUIError), self.pool.use(self.options, _SERVE_CLIENT) as worker:
            if worker.facts.done():
                self.pool.load([worker])
            return worker.loaded.done() and not worker.ended.is_set()
        return False


@dataclass
class Results:
    """The app's, by name."""

    pool: ModelPool

    def offers(self) -> dict[str, float]:
        return {result.name: result.created for result in list_models()}

    def find(self, name: str) -> ServedModel:
        if (result := find_result(name)) is None or result.sizes:
            raise no_such_model(name)
        options = ModelOptions(str(result.path), context=AUTO_CONTEXT)
        return ServedModel(result.name, options, API_CLIENT, result.listing.weights)

    def ready(self) -> bool:
        """Each loads when it is asked for."""
        return True


Catalogue = OneModel | Results
"""Its methods may block, and are called from several threads."""
