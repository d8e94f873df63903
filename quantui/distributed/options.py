"""What the user asked of a cluster, checked without importing Ray or torch."""

import socket
from dataclasses import dataclass
from importlib.util import find_spec
from urllib.parse import urlsplit

import psutil

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote

LOCAL, AUTO = "local", "auto"
_USUAL_PORT = 6379
_CONNECT_SECONDS = 3


@dataclass(frozen=True)
class ClusterOptions:
    """The job's own options. On a cluster, they apply to each worker."""

    address: str
    device: str = "auto"
    threads: int | None = None
    max_memory: str | int | None = None


def ray_obstacle() -> str | None:
    """Why no job can use Ray here, if none can."""
    if find_spec("ray"):
        return None
    return 'Ray is not installed. Run `pip install ".[ray]"` in a checkout of QuantUI, with the Python that runs it.'


def check_ray(typed: str) -> str:
    """`local`, `auto`, or the HOST:PORT of a head node that accepts connections."""
    if obstacle := ray_obstacle():
        raise QuantUIError(obstacle)
    text = unquote(typed)
    if text.lower() == LOCAL:
        return LOCAL
    address = AUTO if text.lower() == AUTO else _answering(*_host_and_port(text))
    # Ray would look for a minute before it said so.
    if not any((process.info["name"] or "").startswith("raylet") for process in psutil.process_iter(["name"])):
        head = "HOST:PORT" if address == AUTO else address
        raise QuantUIError(
            f"This machine is in no Ray cluster. Join one with `ray start --address={head}`, "
            "adding `--num-cpus=0 --num-gpus=0` if it should do none of the work."
        )
    return address


def _answering(host: str, port: int) -> str:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise QuantUIError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Start one with `ray start --head` and give the address that it prints, or give `local`."
        ) from error
    return address


def _host_and_port(text: str) -> tuple[str, int]:
    remedy = "Give `local`, or the HOST:PORT that `ray start --head` prints."
    if "://" in text:
        raise QuantUIError(f"{text!r} is a Ray Client or dashboard address, which a job cannot use. {remedy}")
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text.rstrip("/") and "@" not in text and " " not in text:
            return parts.hostname, _USUAL_PORT if parts.port is None else parts.port
    except ValueError:
        pass
    raise QuantUIError(f"{text!r} is not the address of a Ray cluster. {remedy}")
