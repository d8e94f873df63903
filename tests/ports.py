"""Ports for servers that start in processes of their own."""

import errno
import secrets
import socket

# Until the server has started, the system could give a port of its own range to any connection. Ray's are below these.
_PORTS = range(20_000, 32_768)


def free_port():
    while True:
        try:
            with socket.create_server(("127.0.0.1", secrets.choice(_PORTS))) as free:
                return free.getsockname()[1]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
