"""Who may call: whoever has the key or, where there is none, programs and pages of this machine."""

import hmac
import re
from collections.abc import Iterator
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers

from hoifast.errors import InputError
from hoifast.server.errors import Refusal

SHORTEST_KEY = 16
# How the headers end in which proxies name a request's origin: X-Forwarded-For, X-Real-IP, CF-Connecting-IP,
# X-Envoy-External-Address, X-Forwarded-Host, X-Original-Host and so on.
ORIGIN_HEADERS = ("forwarded-for", "-ip", "-ipv6", "-addr", "-address", "-host")
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to is up to whoever owns the name."""
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return ((isinstance(address, IPv6Address) and address.ipv4_mapped) or address).is_loopback


class Access:
    """A FastAPI dependency. It runs before any of a body is read."""

    def __init__(self, key: str | None, *, trust_callers: bool = False) -> None:
        if key is not None and not re.fullmatch(rf"[!-~]{{{SHORTEST_KEY},}}", key):
            raise InputError(
                f"the API key should be {SHORTEST_KEY} or more ASCII characters with no spaces: "
                "`openssl rand -hex 24` makes one"
            )
        self._key, self._trusts = key, trust_callers

    async def __call__(self, http: Request, bearer: Bearer) -> None:
        if self._key is not None:
            if not hmac.compare_digest(self._key.encode(), bearer.credentials.encode() if bearer else b""):
                raise Refusal("invalid_api_key", "send this server's key as `Authorization: Bearer KEY`")
        elif not self._trusts:
            _check_local(http)


def _check_local(http: Request) -> None:
    """Any site can make a browser post to a loopback port, or point its own name there to read answers."""
    host = http.headers.get("host", "")
    if not (http.client and is_loopback(http.client.host) and _names_loopback(host)):
        raise Refusal("not_local", "without an API key, only this machine is answered, as localhost")
    origins = list(_forwarded_from(http.headers))
    if not all(map(_names_loopback, origins)) or ("via" in http.headers and not origins):
        raise Refusal("not_local", "without an API key, requests forwarded from elsewhere are refused")
    if http.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise Refusal("foreign_origin", "without an API key, pages of other sites are not answered")


def _forwarded_from(headers: Headers) -> Iterator[str]:
    """Every address and host name that a proxy says the request came from or was sent to."""
    for name, value in headers.items():
        if name in ("forwarded", "x-forwarded"):  # RFC 7239: for=192.0.2.1;host=example.org, for="[::1]:80"
            pairs = (pair.strip().partition("=") for pair in re.split("[,;]", value))
            yield from (place.strip('"') for key, _, place in pairs if key.lower() in ("for", "host"))
        elif name.endswith(ORIGIN_HEADERS):
            yield from (place.strip() for place in value.split(","))


def _names_loopback(place: str) -> bool:
    """`place` may have a port."""
    return is_loopback(place) or (
        (match := re.fullmatch(r"(\[.*\]|[^:]*):\d+", place)) is not None and is_loopback(match[1])
    )
