"""Telling this machine from the rest of the network."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_from_this_machine(headers: Mapping[str, str]) -> bool:
    """Another site's page can reach loopback through the browser, even under a name of its own that points here."""
    host = f"//{headers.get('host', '')}"
    try:
        return all(is_loopback(urlsplit(name).hostname or "") for name in (host, headers.get("origin", host)))
    except ValueError:
        return False
