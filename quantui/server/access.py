"""Who may call the API."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from quantui.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    if key is None:
        _require_local(headers)
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients may send both, of which one is meant for another server.
    if not any(_is_key(given, key) for given in (token * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))):
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
        raise ApiError(401, message, "invalid_api_key")


def _is_key(given: str, key: str) -> bool:
    """Digests are all of one length, so the time taken does not tell the key's."""
    digests = (hashlib.sha256(each).digest() for each in (given.strip().encode("latin-1"), key.encode()))
    return hmac.compare_digest(*digests)


def _require_local(headers: Mapping[str, str]) -> None:
    """Any web page can make a browser call loopback: openly, or by pointing a name of its own there."""
    host = headers.get("host", "")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        raise ApiError(403, "Without a key, the API answers only to a loopback name. Call 127.0.0.1, or set a key.")
    foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise ApiError(403, "Without a key, the API does not answer other web pages. Call it from a program.")
