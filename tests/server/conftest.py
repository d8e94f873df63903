import multiprocessing
import socket
import threading
from contextlib import contextmanager, suppress

import openai
import pytest

from quantui.core.errors import QuantUIError
from quantui.server import worker
from quantui.server.catalogue import OneModel
from quantui.server.orders import ModelOptions
from quantui.server.server import ApiServer


class ChildInThread:
    """Stands in for a worker process, which would spend seconds on its imports and be out of a patch's reach."""

    def __init__(self, target, *args, memory_remedy):
        self._connection, theirs = multiprocessing.Pipe()
        self._failure = "The process was killed."

        def run():
            try:
                target(theirs, *args)
            except QuantUIError as error:
                self._failure = str(error)
            self._shut(theirs)

        threading.Thread(target=run, daemon=True).start()

    def send(self, message):
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout):
        try:
            return self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError):
            raise QuantUIError(self._failure) from None

    def kill(self):
        self._shut(self._connection)

    @staticmethod
    def _shut(connection):
        with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end, suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def workers_in_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Child", ChildInThread)
        yield


@pytest.fixture(scope="module")
def running():
    """Runs a uvicorn server on a free port, and gives a client for it."""

    @contextmanager
    def run(server, key=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            # Strict validation holds every response against the client's own types.
            options = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
            try:
                with openai.OpenAI(base_url=url, api_key=key or "none", **options) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return run


@pytest.fixture(scope="module")
def serving(workers_in_threads, running):
    def serve(folder, key=None, context=256):
        catalogue = OneModel("tiny", ModelOptions(str(folder), context=context), lambda done, total: None)
        catalogue.wait_until_loaded()
        return running(ApiServer(catalogue, key), key)

    return serve
