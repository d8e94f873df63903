"""Takes the address of the app or of the API."""

import errno
import socket

from quantui.core.errors import QuantUIError, require_range


def listen(host: str, port: int) -> socket.socket:
    require_range("port", port, 0, 65_535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise QuantUIError(f"Port {port} is already in use. Choose another with --port.") from error
        raise QuantUIError(f"Cannot listen there: {error.strerror}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each token could wait for the last one's ACK.
    return listener
