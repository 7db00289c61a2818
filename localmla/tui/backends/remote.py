"""Any server that speaks OpenAI's chat completions."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import httpx2

from localmla.chat.request import CHAT_KEY_PREFIX
from localmla.chat.updates import Done, Reasoning, Score, Scores, Text, Update
from localmla.errors import InputError, LocalmlaError, ModelError
from localmla.network import making_client, proxy_variable
from localmla.reporting import Reporter
from localmla.tui.backends.backend import (
    ALTERNATIVES,
    Agrees,
    Backend,
    Offer,
    Profile,
    Readings,
    can_chat,
)
from localmla.tui.backends.remote_failures import (
    failure,
    refusal,
    refusal_by_status,
    whole_characters,
)
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.knobs import KNOBS, Values, effort_of

OURS = "localmla"  # as `owned_by` has it
_STANDARD = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "max_tokens")
_KNOBS_BY_OWNER = {
    **dict.fromkeys((OURS, "vllm", "sglang"), tuple(KNOBS)),
    "llamacpp": (*_STANDARD, "top_k", "min_p", "thinking"),
}
_CONTINUING = (OURS, "vllm", "sglang")  # which take `continue_final_message`
_LOOPBACK = ("127.0.0.1", "::1", "localhost")  # which no proxy stands in front of
_ANSWER_S = 10  # for a connection, and for all of any answer but a reply
_NOTICE_S = 30  # without a word of a reply
_SILENCE_S = 600  # without a byte of one: a server may load a model, or read a long prompt


class RemoteBackend(Backend):
    def __init__(self, url: str, api_key: str | None = None) -> None:
        address = _address(url)
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key has characters that no key has. Copy it again.")
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        is_far = address.host not in _LOOPBACK
        self._proxy_variable = proxy_variable(self.url) if is_far else None
        with making_client():
            self._client = httpx2.AsyncClient(
                base_url=address,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx2.Timeout(_SILENCE_S, connect=_ANSWER_S),
                trust_env=is_far,
            )
        self._reporter = Reporter()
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
            if card.get("owned_by") != OURS or can_chat(card["id"])
        ]

    async def fetch(self, name: str, reporter: Reporter, agrees: Agrees) -> None:
        """That is up to the server."""

    async def load(self, name: str, reporter: Reporter) -> Profile:
        """A name that is not listed may be an alias, so the server is left to judge it."""
        cards, self._reporter = await self._cards(), reporter
        unlisted = {"id": name, "owned_by": cards[0].get("owned_by") if cards else None}
        self._card = next((card for card in cards if card["id"].lower() == name.lower()), unlisted)
        knobs = _KNOBS_BY_OWNER.get(str(self._card.get("owned_by")), _STANDARD)
        return Profile(self._card["id"], knobs, {}, _context(self._card))

    async def reply(
        self, chat: Chat, chosen: Values, wants_scores: bool
    ) -> AsyncGenerator[Update, None]:
        body = self._request(chat, chosen, wants_scores)
        reason, whole, looped = None, False, False
        usage: dict[str, Any] = {}
        with self._explained(_SILENCE_S), self._noticing_silence() as has_spoken:
            async with self._client.stream("POST", "chat/completions", json=body) as response:
                await self._check(response)
                async for event in httpx2.EventSource(response):
                    has_spoken()
                    if whole := event.data.strip() == "[DONE]":
                        break
                    chunk = json.loads(event.data or "{}")
                    if chunk.get("error"):
                        raise refusal(chunk, "The server has failed")
                    usage = chunk.get("usage") or usage
                    for choice in (chunk.get("choices") or [])[:1]:
                        reason = choice.get("finish_reason") or reason
                        looped = looped or choice.get("looped") is True
                        for update in _updates(choice):
                            yield update
            if not (whole or reason):
                raise ModelError(f"{self.url} broke off the reply. Try again.")
            yield _done(reason, looped, usage)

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
        if body.pop("effort", None):
            body["reasoning_effort"] = effort_of(chosen)
        if chat.continues:
            if self._card.get("owned_by") not in _CONTINUING:
                raise InputError(
                    f"{self.url} is not known to continue a reply, as OpenAI's API cannot. Ask the "
                    "model to go on, in a message."
                )
            body.update(continue_final_message=True, add_generation_prompt=False)
        if is_ours := self._card.get("owned_by") == OURS:
            body["prompt_cache_key"] = CHAT_KEY_PREFIX + chat.id
        if wants_scores or is_ours:  # others may refuse, or slow down
            body.update(logprobs=True, top_logprobs=ALTERNATIVES)
        return body

    async def _cards(self, patience_s: float | None = None) -> list[dict[str, Any]]:
        with self._explained(patience_s := patience_s or _ANSWER_S):
            async with asyncio.timeout(patience_s):
                await self._check(response := await self._client.get("models"))
            cards = response.json()["data"] or []
            return [{**card, "id": whole_characters(card["id"])} for card in cards]

    async def _check(self, response: httpx2.Response) -> None:
        if not response.is_success:
            await response.aread()
            raise refusal_by_status(response, self.url)

    @contextlib.contextmanager
    def _noticing_silence(self) -> Iterator[Callable[[], None]]:
        """Yields what to call at each sign of life."""
        loop = asyncio.get_running_loop()
        notice = f"Still waiting for {self.url}. Esc stops the reply."
        timer = loop.call_later(_NOTICE_S, self._reporter.notice, notice)

        def restart() -> None:
            nonlocal timer
            timer.cancel()
            timer = loop.call_later(_NOTICE_S, self._reporter.notice, notice)

        try:
            yield restart
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def _explained(self, patience_s: float) -> Iterator[None]:
        strange = f"{self.url} does not answer as OpenAI's API does. Check the address."
        try:
            yield
        except LocalmlaError:
            raise
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(strange) from None
        except (httpx2.HTTPError, OSError) as error:
            raise failure(error, self.url, self._proxy_variable, patience_s) from None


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


def _updates(choice: dict[str, Any]) -> Iterator[Update]:
    if entries := (choice.get("logprobs") or {}).get("content"):
        yield Scores(list(map(_score, entries)))
    delta = choice.get("delta") or {}
    if reasoning := whole_characters(delta.get("reasoning_content") or delta.get("reasoning")):
        yield Reasoning(reasoning)
    if content := whole_characters(delta.get("content")):
        yield Text(content)


def _score(entry: dict[str, Any]) -> Score:
    text, top = whole_characters(entry["token"]), list(map(_score, entry.get("top_logprobs") or []))
    return Score(0, text, bytes(entry.get("bytes") or text.encode()), float(entry["logprob"]), top)


def _done(reason: str | None, looped: bool, usage: dict[str, Any]) -> Done:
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
        looped=looped,
    )
