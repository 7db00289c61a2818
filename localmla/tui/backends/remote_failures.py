"""What a server's refusal or a failed request means, in words for the user."""

import re
import socket
import ssl
from typing import Any

import httpx2

from localmla.chat.request import PromptTooLongError
from localmla.errors import InputError, LocalmlaError, ModelError
from localmla.network import causes
from localmla.tui.backends.backend import NoAnswerError

_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)
_OUR_COUNTS = re.compile(r"(about )?(\d+) tokens > (\d+) maximum")


def whole_characters(value: str | None) -> str:
    """JSON can hold half a character, which neither a terminal nor SQLite takes."""
    return (value or "").encode(errors="replace").decode()


def failure(error: Exception, url: str, proxy_variable: str | None, waited_s: float) -> ModelError:
    """Of a request that got no status, or no end."""
    peer = f"the proxy in {proxy_variable}" if proxy_variable else url
    cause, fix = str(error).rstrip(".") or type(error).__name__, f"Check {peer}"
    if isinstance(error, httpx2.ConnectTimeout):
        cause = f"connecting to {peer} timed out"
    elif isinstance(error, httpx2.TimeoutException | TimeoutError):
        cause, fix = f"it timed out after {waited_s:g} s", "The server may be stuck or overloaded"
    elif isinstance(error, httpx2.ReadError | httpx2.WriteError | httpx2.RemoteProtocolError):
        cause, fix = "the connection broke off", "Check the server's log, and try again"
    for each in causes(error):
        if isinstance(each, socket.gaierror):
            cause = "the host's name cannot be looked up"
        elif isinstance(each, ConnectionRefusedError):
            cause, fix = "the connection is refused", f"Check that {peer} is running"
        elif isinstance(each, ssl.SSLCertVerificationError):
            cause = f"its certificate is not trusted: {each.verify_message}"
            fix = "Check the clock, or add it to the system's certificates"
        elif isinstance(each, ssl.SSLError) and isinstance(error, httpx2.ConnectError):
            cause, fix = "no TLS connection can be made", "Try http:// in place of https://"
    return NoAnswerError(f"No answer from {url} ({cause}). {fix}.")


def refusal_by_status(response: httpx2.Response, url: str) -> LocalmlaError:
    status = response.status_code
    lead = f"{url} answered {status}"
    if status == 401:
        return InputError(f"{url} wants a valid key. Give it with --api-key.")
    if response.has_redirect_location:
        target = response.headers["Location"][:200]
        return ModelError(f"{url} redirects to {target}. If you trust that, give it as --url.")
    wait = response.headers.get("Retry-After", "")
    later = f"Try again in {wait} s." if wait.isdecimal() else "Try again later."
    try:
        error = refusal(response.json(), lead)
    except (ValueError, AttributeError):  # a page for people, as a proxy sends
        is_passing = status == 429 or status >= 500
        fix = later if is_passing else "Check the address; most end in /v1."
        return ModelError(f"{lead} ({httpx2.codes.get_reason_phrase(status)}). {fix}")
    return ModelError(f"{str(error).rstrip('.')}. {later}") if status == 429 else error


def refusal(document: Any, lead: str) -> LocalmlaError:
    error = document.get("error") or document.get("detail") or document
    message = error.get("message", error) if isinstance(error, dict) else error
    words = whole_characters(str(message))[:500]
    if _TOO_LONG.search(str(error)):
        if counts := _OUR_COUNTS.search(words):
            return PromptTooLongError(
                words, int(counts[2]), int(counts[3]), is_estimate=bool(counts[1])
            )
        return PromptTooLongError(words)
    return ModelError(f"{lead}: {words}")
