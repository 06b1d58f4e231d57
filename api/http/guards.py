"""Request guards: the API key, and Host and Origin checks against DNS rebinding and CSRF."""

from __future__ import annotations

import functools
import hmac
import ipaddress
from urllib.parse import urlsplit

from flask import Response, request
from werkzeug.exceptions import Forbidden, Unauthorized

from api.http.state import state_of
from api.settings import ServerOptions

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_OPEN_ROUTES = ("native.health", "playground.page", "playground.icon", "playground.file")


def check_request() -> Response | None:
    options = state_of().options
    _check_host(options)
    _check_origin(options)
    if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
        return _preflight()  # a CORS preflight never carries the API key
    if options.api_key and request.endpoint not in _OPEN_ROUTES:
        _check_key(options.api_key)
    return None


def add_headers(response: Response) -> Response:
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.add("Vary", "Origin")
    if (origin := request.headers.get("Origin")) and _is_listed(origin, state_of().options):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"
    return response


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address is not None and address.is_loopback


def _check_host(options: ServerOptions) -> None:
    """Reject an unknown Host header, which is the sign of a DNS rebinding attack."""
    allowed = {_host_name(name) for name in options.allowed_host}
    if "*" in allowed or not (allowed or is_loopback(request.environ["SERVER_NAME"])):
        return
    name = _host_name(request.headers.get("Host", "localhost"))
    is_local = name in _LOCAL_NAMES or name.endswith(".localhost") or _ip_address(name)
    if not is_local and name not in allowed and name != options.host.lower():
        raise Forbidden(
            f"the Host {name[:255]!r} is not known here. If it is this server's name, "
            "add it with --allowed-host"
        )


def _check_origin(options: ServerOptions) -> None:
    # Withholding CORS headers is not enough: a page can POST text/plain without a preflight.
    origin = request.headers.get("Origin")
    if origin is None or _is_listed(origin, options):
        return
    if origin.lower().partition("://")[2] != request.headers.get("Host", "?").lower():
        raise Forbidden(
            f"pages from {origin[:255]!r} may not call this server. Allow them with --cors-origin"
        )


def _is_listed(origin: str, options: ServerOptions) -> bool:
    matches = ("*", origin.lower())
    return any(allowed.rstrip("/").lower() in matches for allowed in options.cors_origin)


def _preflight() -> Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return Response(status=204, headers=headers)


def _check_key(key: str) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    candidates = (bearer, request.headers.get("X-Api-Key", ""))
    if not any(hmac.compare_digest(sent.strip().encode(), key.encode()) for sent in candidates):
        raise Unauthorized("the API key is missing or wrong. Send `Authorization: Bearer <key>`")


def _host_name(host: str) -> str:
    """Return a host's name without its scheme, port or brackets."""
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host


@functools.lru_cache(maxsize=64)
def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
