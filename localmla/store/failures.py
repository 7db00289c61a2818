"""What a failed request to the hub means, in words for the user.

The HTTP client, and so the classes of its errors, vary with huggingface_hub's version. The
standard library's errors that cause them do not.
"""

import contextlib
import json
import re
import socket
import ssl
import time
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError
from localmla.network import causes, proxy_variable
from localmla.spelling import suggestion
from localmla.store.apps.holdings import Holdings
from localmla.store.catalogue import listing_of
from localmla.store.home import Slot

TOKEN_ADVICE = "A token raises the limit: set HF_TOKEN, or run `hf auth login`."
_TIMED_OUT, _TOO_MANY_REQUESTS = 408, 429
_UNSTATED_RESET_S = 30


class Trouble(NamedTuple):
    """A failure that another try may mend."""

    cause: str
    fix: str


def refusal(error: Exception, name: str) -> LocalmlaError | None:
    """A failure that no other try would mend, while the repository `name` was being read."""
    if hub.constants.HF_HUB_OFFLINE:
        return ResourceError(
            f"{name} is not all in the hub's cache, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model."
        )
    if isinstance(error, errors.HFValidationError):
        return ModelError(f"{name} is no folder here, and no name on the hub. Check it.")
    if not hub.constants.ENDPOINT.lower().startswith(("http://", "https://")):
        return InputError("HF_ENDPOINT must start with https:// or http://. Mend or unset it.")
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ResourceError(
                f"The hub's certificate is not trusted ({cause.verify_message}). Check the "
                "clock. Behind a proxy that inspects traffic, set SSL_CERT_FILE to its certificate."
            )
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal_by_status(error, name)
    return None


def _refusal_by_status(error: errors.HfHubHTTPError, name: str) -> LocalmlaError | None:
    status = error.response.status_code
    if status in (_TIMED_OUT, _TOO_MANY_REQUESTS) or status >= 500:
        return None
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or set "
            "HF_TOKEN."
        )
    answer = _answer(error)
    if status not in (401, 403, 404):
        return ResourceError(f"A request for {name} is refused ({answer}). Check {_route()}.")
    if listing_of(name):
        return ModelError(
            f"The hub does not give {name} out ({answer}). Check that no proxy or HF_ENDPOINT "
            "blocks it, and that any HF_TOKEN is valid."
        )
    return ModelError(
        f"{name} is no folder here, and the hub does not give it out ({answer}). "
        f"{_other_meaning(name)}Check the name; for a private model set HF_TOKEN."
    )


def _other_meaning(name: str) -> str:
    """Ollama and LM Studio also have names like a repository's, which count only in full."""
    held = (model.name for model in Holdings().named(name))
    return suggestion(name, held, 0) or Slot(name).if_mistyped()


def trouble(error: Exception) -> Trouble:
    check_route = f"Check {_route()}"
    if isinstance(error, errors.HfHubHTTPError):
        return Trouble(f"the hub is failing ({_answer(error)})", "Wait a while")
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return Trouble("something other than the hub answers, such as a login page", check_route)
    for cause in causes(error):
        if isinstance(cause, TimeoutError):
            return Trouble("the request timed out with no answer", check_route)
        if isinstance(cause, socket.gaierror):
            return Trouble(f"the address of {_peer()} cannot be looked up", check_route)
        if isinstance(cause, ConnectionRefusedError):
            return Trouble(f"{_peer()} refuses the connection", check_route)
    return Trouble(_one_line(str(error)) or type(error).__name__, check_route)


def rate_limit_reset_s(error: Exception) -> float | None:
    """How long the hub wants no requests, if that is why this one failed."""
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    if error.response.status_code != _TOO_MANY_REQUESTS:
        return None
    limit = parse_ratelimit_headers(error.response.headers)
    retry_after = error.response.headers.get("Retry-After", "").strip()
    if limit and not (limit.remaining and retry_after):
        return limit.reset_in_seconds
    if retry_after.isdecimal():
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return _UNSTATED_RESET_S


def _peer() -> str:
    variable = proxy_variable(hub.constants.ENDPOINT)
    return f"the proxy in {variable}" if variable else "the hub"


def _route() -> str:
    if proxy_variable(hub.constants.ENDPOINT):
        return _peer()
    return "the connection" if hub.constants.ENDPOINT.endswith("huggingface.co") else "HF_ENDPOINT"


def _answer(error: errors.HfHubHTTPError) -> str:
    said = _one_line(error.server_message or "")
    return f"HTTP {error.response.status_code}" + (f": {said}" if said else "")


def _one_line(text: str) -> str:
    """Without addresses, which may be signed or hold a password."""
    return re.sub(r"\w+://\S+", "...", text.strip().partition("\n")[0][:200]).rstrip(".")
