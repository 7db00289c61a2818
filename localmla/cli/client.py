"""Talks to the `localmla serve` of this computer, for `ps`, `stop` and `launch`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from localmla.cli.serve import DEFAULT_HOST, DEFAULT_PORT
from localmla.cli.settings import Settings
from localmla.errors import InputError, LocalmlaError, ResourceError

if TYPE_CHECKING:
    import httpx2

Port = Annotated[
    int | None, typer.Option(min=0, max=65535, help=f"The server's. Default: {DEFAULT_PORT}.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="LOCALMLA_API_KEY", help="The server's.")]

ANSWER_S = 10
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a server on every address is there too


class RefusedError(LocalmlaError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client(NamedTuple):
    host: str
    port: int
    key: str

    @classmethod
    def of(cls, settings: Settings, port: int | None, api_key: str | None) -> "Client":
        """For where `serve` would listen with these settings."""
        chosen = settings.values(host=None, port=port, api_key=api_key)
        host, key = chosen.get("host", DEFAULT_HOST).strip("[]"), chosen.get("api_key", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key has characters that no key has. Copy it again.")
        return cls(_LOOPBACK_FOR.get(host, host), chosen.get("port", DEFAULT_PORT), key)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def is_running(self) -> bool:
        """Another program on the port is an error, and is never sent the key."""
        import httpx2

        try:
            answer = httpx2.get(f"{self.url}/health", timeout=ANSWER_S, trust_env=False)
        except httpx2.ConnectError:
            return False
        except httpx2.InvalidURL:
            raise InputError(f"host is {self.host!r}. Give an address, like 127.0.0.1.") from None
        except httpx2.HTTPError:
            answer = None
        if answer is None or answer.headers.get("server") != "localmla":
            raise ResourceError(
                f"What listens at {self.url} does not answer as localmla. Choose another --port."
            )
        return True

    def ask(self, path: str, body: Any = None, patience_s: float | None = ANSWER_S) -> Any:
        """A GET, or with a body a POST."""
        import httpx2

        try:
            answer = httpx2.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=httpx2.Timeout(patience_s, connect=ANSWER_S),
                trust_env=False,
            )
        except httpx2.HTTPError as error:
            raise ResourceError(
                f"The server at {self.url} has stopped answering ({error}). Look at its log."
            ) from None
        if not answer.is_success:
            raise RefusedError(self._cause(answer), answer.status_code)
        return answer.json()

    def _cause(self, answer: "httpx2.Response") -> str:
        if answer.status_code == 401:
            return f"{self.url} wants its key. Pass --api-key, or set LOCALMLA_API_KEY."
        with contextlib.suppress(ValueError, LookupError, TypeError):
            error = answer.json()["error"]  # Ollama's routes have text there, and OpenAI's more
            return error if isinstance(error, str) else str(error["message"])
        return f"{self.url} has answered {answer.status_code}. Look at its log."
