"""The proxy variables, which huggingface_hub's HTTP client reads when it is made."""

import os
import re
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

import huggingface_hub as hub

from localmla.errors import InputError

_VARIABLE = re.compile(r"(https?|all)_proxy", re.IGNORECASE)
_SCHEMES = ("http", "https", "socks5", "socks5h")


def _variables() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if text and _VARIABLE.fullmatch(name)}


def open_session() -> None:
    """Makes the library's client, which refuses the `socks://` that GNOME's settings export."""
    from_gnome = {n: text for n, text in _variables().items() if text.startswith("socks://")}
    os.environ.update({n: text.replace("socks", "socks5", 1) for n, text in from_gnome.items()})
    try:
        hub.get_session()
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


def _is_usable(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        return parts.scheme in _SCHEMES and parts.port != 0
    except ValueError:
        return False


def proxy_variable() -> str | None:
    """The one that requests to the hub go by."""
    endpoint, variables = urlsplit(hub.constants.ENDPOINT), _variables()
    if proxy_bypass(endpoint.netloc):
        return None
    names = (f"{endpoint.scheme}_proxy", "all_proxy")
    return next((n for name in names for n in (name, name.upper()) if n in variables), None)
