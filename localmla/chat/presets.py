"""What another app has set for a model, as in Ollama's Modelfile. A request overrides it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from localmla.chat.request import ChatMessage, GenerationRequest


@dataclass(frozen=True)
class Presets:
    system: str = ""
    messages: tuple[ChatMessage, ...] = field(default=(), hash=False)  # lead every conversation
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict, hash=False)

    def conversation(self, request: GenerationRequest) -> GenerationRequest:
        """With the leading messages, after the request's system prompt or else this one."""
        if not (request.messages and (self.system or self.messages)):
            return request
        first, *others = request.messages
        if first.role == "system":
            return replace(request, messages=[first, *self.messages, *others])
        system = [ChatMessage("system", self.system)] if self.system else []
        return replace(request, messages=[*system, *self.messages, first, *others])

    def limits(self, request: GenerationRequest) -> GenerationRequest:
        """A request's own stop strings replace these, as in Ollama. A raw prompt gets none."""
        stop = request.stop or (self.stop if request.prompt is None else ())
        max_tokens = self.max_tokens if request.max_tokens is None else request.max_tokens
        return replace(request, stop=stop, max_tokens=max_tokens)
