"""Takes the address of the app or of the API."""

import errno
import socket

from quantui.core.errors import QuantUIError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise QuantUIError(f"Port {port} is already in use. Choose another with --port.") from error
        raise QuantUIError(f"Cannot listen there: {error.strerror}. Choose another --host or --port.") from error
