"""What every HTTP client here shares: the proxy variables, and the causes of a failure."""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

from localmla.errors import InputError

_VARIABLE = re.compile(r"(https?|all)_proxy", re.IGNORECASE)
_SCHEMES = ("http", "https", "socks5", "socks5h")


@contextlib.contextmanager
def making_client() -> Iterator[None]:
    """A client reads the proxy variables when it is made, and refuses GNOME's `socks://`."""
    from_gnome = {n: text for n, text in _variables().items() if text.startswith("socks://")}
    os.environ.update({n: text.replace("socks", "socks5", 1) for n, text in from_gnome.items()})
    try:
        yield
    except Exception as error:  # its text may hold the proxy's password
        if unusable := [name for name, text in _variables().items() if not _is_usable(text)]:
            raise InputError(
                f"{unusable[0]} names no proxy that localmla can use. Write http://HOST:PORT or "
                "socks5://HOST:PORT there, or unset it."
            ) from None
        raise InputError(
            f"No connection can be set up ({error}). Check NO_PROXY and SSL_CERT_FILE."
        ) from None
    finally:
        os.environ.update(from_gnome)


def proxy_variable(url: str) -> str | None:
    """The one that requests to this address go by."""
    address, variables = urlsplit(url), _variables()
    if proxy_bypass(address.netloc):
        return None
    names = (f"{address.scheme}_proxy", "all_proxy")
    return next((n for name in names for n in (name, name.upper()) if n in variables), None)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and all that led to it."""
    while error:
        yield error
        if isinstance(error, BaseExceptionGroup):  # one for each address that was tried
            error = error.exceptions[0]
        else:
            error = error.__cause__ or error.__context__


def _variables() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if text and _VARIABLE.fullmatch(name)}


def _is_usable(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        return parts.scheme in _SCHEMES and parts.port != 0
    except ValueError:
        return False
