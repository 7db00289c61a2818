"""Any server that speaks OpenAI's chat completions."""

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx2

from localmla.chat.ask import (
    CHAT_KEY_PREFIX,
    Done,
    PromptTooLongError,
    Reasoning,
    Score,
    Scores,
    Text,
    Update,
)
from localmla.errors import InputError, LocalmlaError, ModelError
from localmla.reporting import Reporter
from localmla.tui.backends.backend import (
    ALTERNATIVES,
    Agrees,
    Backend,
    NoAnswerError,
    Offer,
    Profile,
    Readings,
)
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.knobs import KNOBS, Values

OURS = "localmla"  # as `owned_by` has it
_STANDARD = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "max_tokens")
_KNOBS_BY_OWNER = {
    **dict.fromkeys((OURS, "vllm", "sglang"), tuple(KNOBS)),
    "llamacpp": (*_STANDARD, "top_k", "min_p", "thinking"),
}
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)
_OUR_COUNTS = re.compile(r"(about )?(\d+) tokens > (\d+) maximum")
_ANSWER_S = 10  # for all but a reply, which may wait minutes for a model to load


class RemoteBackend(Backend):
    def __init__(self, url: str, api_key: str | None = None) -> None:
        address = _address(url)
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key has characters that no key has. Copy it again.")
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._client = httpx2.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(_ANSWER_S, read=None),
            trust_env=address.host not in ("127.0.0.1", "::1", "localhost"),  # for proxies
        )
        self._card: dict[str, Any] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._card)

    async def is_ours(self, patience_s: float) -> bool:
        with contextlib.suppress(LocalmlaError):
            return any(card.get("owned_by") == OURS for card in await self._cards(patience_s))
        return False

    async def offers(self) -> list[Offer]:
        """The one that a server of ours has loaded costs nobody a wait."""
        return [
            Offer(card["id"], recommended=card.get("owned_by") == OURS and bool(_context(card)))
            for card in await self._cards()
        ]

    async def fetch(self, name: str, reporter: Reporter, agrees: Agrees) -> None:
        """That is up to the server."""

    async def load(self, name: str, reporter: Reporter) -> Profile:
        """A name that is not listed may be an alias, so the server is left to judge it."""
        cards = await self._cards()
        unlisted = {"id": name, "owned_by": cards[0].get("owned_by") if cards else None}
        self._card = next((card for card in cards if card["id"].lower() == name.lower()), unlisted)
        knobs = _KNOBS_BY_OWNER.get(str(self._card.get("owned_by")), _STANDARD)
        return Profile(self._card["id"], knobs, {}, _context(self._card))

    async def reply(
        self, chat: Chat, chosen: Values, wants_scores: bool
    ) -> AsyncGenerator[Update, None]:
        body = self._request(chat, chosen, wants_scores)
        reason, whole = None, False
        usage: dict[str, Any] = {}
        with self._explained():
            async with self._client.stream("POST", "chat/completions", json=body) as response:
                await self._check(response)
                async for event in httpx2.EventSource(response):
                    if whole := event.data.strip() == "[DONE]":
                        break
                    chunk = json.loads(event.data or "{}")
                    if chunk.get("error"):
                        raise _refusal(chunk, "The server has failed")
                    usage = chunk.get("usage") or usage
                    for choice in (chunk.get("choices") or [])[:1]:
                        reason = choice.get("finish_reason") or reason
                        for update in _updates(choice):
                            yield update
            if not (whole or reason):
                raise ModelError(f"{self.url} broke off the reply. Try again.")
            yield _done(reason, usage)

    def retune(self, chosen: Values) -> None:
        """The API has no way."""

    async def readings(self) -> Readings:
        if self._card.get("owned_by") == OURS and not _context(self._card):  # known once loaded
            cards = await self._cards()
            self._card = next((c for c in cards if c["id"] == self._card["id"]), self._card)
        return Readings(_context(self._card))

    async def close(self) -> None:
        await self._client.aclose()

    def _request(self, chat: Chat, chosen: Values, wants_scores: bool) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._card["id"],
            "messages": [{"role": each.role, "content": each.content} for each in chat.prompt()],
            "stream": True,
            "stream_options": {"include_usage": True},
            **chosen,
        }
        if (thinks := body.pop("thinking", None)) is not None:
            names = ("enable_thinking", "thinking")  # templates know it by one or the other
            body["chat_template_kwargs"] = dict.fromkeys(names, bool(thinks))
        if is_ours := self._card.get("owned_by") == OURS:
            body["prompt_cache_key"] = CHAT_KEY_PREFIX + chat.id
        if wants_scores or is_ours:  # others may refuse, or slow down
            body.update(logprobs=True, top_logprobs=ALTERNATIVES)
        return body

    async def _cards(self, patience_s: float = _ANSWER_S) -> list[dict[str, Any]]:
        with self._explained():
            await self._check(response := await self._client.get("models", timeout=patience_s))
            return [{**card, "id": _text(card["id"])} for card in response.json()["data"] or []]

    async def _check(self, response: httpx2.Response) -> None:
        if response.status_code == 401:
            raise InputError(f"{self.url} wants a valid key. Give it with --api-key.")
        if not response.is_success:
            await response.aread()
            lead = f"{self.url} answered {response.status_code}"
            try:
                document = response.json()
            except ValueError:
                raise ModelError(f"{lead}. Check the address; most end in /v1.") from None
            raise _refusal(document, lead)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        strange = f"{self.url} does not answer as OpenAI's API does. Check the address."
        try:
            yield
        except LocalmlaError:
            raise
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(strange) from None
        except httpx2.HTTPError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise NoAnswerError(
                f"No answer from {self.url} ({cause}). Check that the server is running."
            ) from None


def _address(url: str) -> httpx2.URL:
    """People give the base, the bare host, or the whole endpoint."""
    text = url.strip().rstrip("/").removesuffix("/chat/completions")
    with contextlib.suppress(httpx2.InvalidURL):
        address = httpx2.URL(text if "://" in text else f"http://{text}")
        if (
            address.scheme in ("http", "https")
            and address.host
            and 0 <= (address.port or 0) < 2**16
        ):
            return address.copy_with(path="/v1") if address.path == "/" else address
    raise InputError(f"--url is {url[:200]!r}. Write it like http://127.0.0.1:8000/v1.")


def _context(card: dict[str, Any]) -> int | None:
    context = card.get("max_model_len") or card.get("context_length")
    return context if isinstance(context, int) else None


def _text(value: str | None) -> str:
    """JSON can hold half a character, which neither a terminal nor SQLite takes."""
    return (value or "").encode(errors="replace").decode()


def _updates(choice: dict[str, Any]) -> Iterator[Update]:
    if entries := (choice.get("logprobs") or {}).get("content"):
        yield Scores(list(map(_score, entries)))
    delta = choice.get("delta") or {}
    if reasoning := _text(delta.get("reasoning_content") or delta.get("reasoning")):
        yield Reasoning(reasoning)
    if content := _text(delta.get("content")):
        yield Text(content)


def _score(entry: dict[str, Any]) -> Score:
    text, top = _text(entry["token"]), list(map(_score, entry.get("top_logprobs") or []))
    return Score(0, text, bytes(entry.get("bytes") or text.encode()), float(entry["logprob"]), top)


def _done(reason: str | None, usage: dict[str, Any]) -> Done:
    """What the server has not counted is 0."""
    return Done(
        reason="length" if reason == "length" else "stop",
        stop=None,
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        reasoning_tokens=0,
        prefill_tps=0,
        decode_tps=0,
    )


def _refusal(document: Any, lead: str) -> LocalmlaError:
    error = document.get("error") or document.get("detail") or document
    words = _text(str(error.get("message", error) if isinstance(error, dict) else error))[:500]
    if _TOO_LONG.search(str(error)):
        if counts := _OUR_COUNTS.search(words):
            return PromptTooLongError(
                words, int(counts[2]), int(counts[3]), is_estimate=bool(counts[1])
            )
        return PromptTooLongError(words)
    return ModelError(f"{lead}: {words}")
