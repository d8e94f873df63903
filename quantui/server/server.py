"""`quantui serve`: one model behind the API."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import uvicorn
from rich.console import Console
from rich.progress import Progress

from quantui.core.errors import QuantUIError, require_range
from quantui.core.paths import typed_path, unquote
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.pool import ModelPool
from quantui.engine.reply import MAX_CONTEXT, describe_decoder
from quantui.engine.template_override import read_template
from quantui.engine.worker import Loaded, ModelOptions
from quantui.hardware.cpu import choose_threads
from quantui.server.access import is_loopback
from quantui.server.catalogue import OneModel, context_of
from quantui.server.listening import listen
from quantui.server.routes import build_api

_GRACE_SECONDS = 3
_REDRAW_SECONDS = 0.1
# Longer than clients keep an idle connection, or they might send on one just as it is closed.
_KEEP_ALIVE_SECONDS = 75


def serve(
    model: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    backend: str = "auto",
    context: int | None = None,
    kv_bits: int = 16,
    speculation: bool = True,
    draft: str | Path | None = None,
    threads: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat_template: str | Path | None = None,
    base: str | Path | None = None,
) -> None:
    """Answer requests until Ctrl-C. Port 0 takes a free one. The key may also be in QUANTUI_API_KEY."""
    host = host.strip().strip("[]")
    key = _checked_key(os.environ.get("QUANTUI_API_KEY") or None if api_key is None else api_key, host)
    if context is None:
        context = AUTO_CONTEXT
    else:
        require_range("context length", context, 2, MAX_CONTEXT)
    drafter = None if draft is None else str(draft)
    options = ModelOptions(str(model), backend, context, trust_remote_code, revision, kv_bits, speculation, drafter)
    template = None if chat_template is None else read_template(chat_template)
    options = replace(options, chat_template=template, base=None if base is None else str(base))
    catalogue = OneModel(ModelPool(choose_threads(threads)), _name_of(model), options)
    with listen(host, port) as listener, ThreadPoolExecutor(1) as loader, closing(catalogue.pool):
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        server = ApiServer(catalogue, key)
        starting = loader.submit(_start, server, catalogue, address)  # Meanwhile /health answers, and requests wait.
        try:
            server.run([listener])
        except KeyboardInterrupt:
            catalogue.pool.close()
            if starting.exception():
                raise
        starting.result()


class ApiServer(uvicorn.Server):
    def __init__(self, catalogue: OneModel, key: str | None) -> None:
        config = uvicorn.Config(
            build_api(catalogue, key),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._pool = catalogue.pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Open requests end with a reason, and need not be waited for.
        self._pool.close("The server is stopping. Send the request again once it is back.")
        await super().shutdown(sockets)


def _start(server: ApiServer, catalogue: OneModel, address: str) -> None:
    try:
        loaded = _load(catalogue)
        decoder = describe_decoder(loaded.backend, loaded.general_path)
        print(
            f"Serving {catalogue.name} at http://{address}/v1 on {decoder} "
            f"It runs up to {loaded.slots} replies at once, each with a context of {loaded.context:,} tokens "
            "(Ctrl-C stops it)",
            flush=True,
        )
    except Exception:
        server.should_exit = True
        raise


def _load(catalogue: OneModel) -> Loaded:
    console, served = Console(stderr=True), catalogue.find(catalogue.name)
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
        catalogue.pool.use(served.options, served.client) as worker,
    ):
        task = bar.add_task("Loading", total=None)
        worker.facts.result()
        catalogue.pool.load([worker])
        while not wait([worker.loaded], _REDRAW_SECONDS).done:
            stage, done, total = worker.progress
            bar.update(task, description=stage, completed=done, total=total or None)
        return worker.loaded.result()._replace(context=context_of(catalogue.pool, worker, served.options))


def _checked_key(key: str | None, host: str) -> str | None:
    if key is None:
        if not is_loopback(host):
            raise QuantUIError(
                f"Listening on {host!r} would let anyone on the network use the model. "
                "Add --api-key KEY, or leave out --host."
            )
        return None
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise QuantUIError("The API key is empty, or has characters that a header cannot carry. Use plain ASCII.")
    return key


def _name_of(model: str | Path) -> str:
    if os.path.isfile(path := typed_path(model)):  # noqa: PTH113 - it never raises.
        return path.name  # In the Hub's cache it is a link, to a file that is named by its hash.
    return path.resolve().name if os.path.exists(path) else unquote(str(model))  # noqa: PTH110 - it never raises.
