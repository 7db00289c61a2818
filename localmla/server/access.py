"""Who may use the port.

Any web page can make a browser call a local port: openly, which shows in `Origin`, or by pointing
its own name at this machine, which shows in `Host`.
"""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from localmla.errors import InputError
from localmla.server.errors import ApiError
from localmla.server.names import matches

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:/@]+))(?::\d*)?")


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] = ()  # beside loopback; a `*` in these matches anything
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch("[!-~]+", self.key):
            raise InputError("An API key is one or more ASCII characters, without spaces.")
        for origin in self.origins:
            if origin != "*" and not re.fullmatch(r"[\w+.*-]+://[^/]+/?|null", origin):
                raise InputError(
                    f"--allow-origin is {origin!r}. Give a scheme and a host, as in "
                    "https://example.com."
                )

    def check_origin(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if origin is not None and not self._allows_origin(origin.lower()):
            raise ApiError(
                403,
                f"Pages from {origin[:200]!r} may not use this server. To let them, name that "
                "origin in --allow-origin.",
                reason=f"the origin {origin[:200]!r} is not in --allow-origin",
            )

    def check_caller(self, request: Request) -> None:
        if self._has_key(request):
            return
        if not self._allows_host(request):
            name = _name_in(request.headers.get("host", ""))[:200]
            raise ApiError(
                403,
                f"The host {name!r} is not this server's. Send a valid API key (--api-key), or "
                "name that host in --allow-host.",
                reason=f"the host {name!r} is not in --allow-host",
            )
        if self.key and request.scope["path"] != "/health":
            raise ApiError(
                401,
                "The API key is missing or wrong. Send the one from --api-key, as "
                "`Authorization: Bearer KEY` or `x-api-key: KEY`.",
                code="invalid_api_key",
                reason="the API key is missing or wrong",
            )

    def _allows_origin(self, origin: str) -> bool:
        scheme, _, authority = origin.partition("://")
        return (scheme in ("http", "https") and is_loopback(_name_in(authority))) or any(
            matches(origin, allowed.rstrip("/")) for allowed in self.origins
        )

    def _allows_host(self, request: Request) -> bool:
        name = _name_in(request.headers.get("host", ""))
        own_address, _ = request.scope["server"]
        return (
            is_loopback(name)
            or name == own_address
            or any(matches(name, _name_in(allowed) or allowed) for allowed in self.hosts)
        )

    def _has_key(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return self.key is not None and any(
            hmac.compare_digest(offer.strip().encode(), self.key.encode()) for offer in offers
        )


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """A browser's preflight carries no key, so it is answered between the two checks."""
    for_browsers = CORSMiddleware(
        _behind(access.check_caller, app),
        allow_origin_regex=".*",
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return _behind(access.check_origin, for_browsers)


def _behind(check: Callable[[Request], None], app: ASGIApp) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            check(request)
        except ApiError as error:
            await error.response(request)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return checked


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _name_in(authority: str) -> str:
    """Without its port or brackets. It is empty if that is no host."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""
