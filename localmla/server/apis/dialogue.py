"""What the requests that hold a conversation share: its entries, and how the model reasons."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from localmla.chat.efforts import EFFORTS
from localmla.chat.request import GenerationRequest
from localmla.server.apis.fields import Body, Fields, refused
from localmla.server.apis.history.conversation import conversation
from localmla.server.apis.history.entries import Entry

Verbosity = Literal["low", "medium", "high", "auto"]
_Budget = Annotated[int, Field(ge=-1)]  # of reasoning tokens; -1 is none
_REASONING_OFF = (False, "none", "minimal", "disabled")
_VERBOSITY_NOTES = {"low": "Keep your answers short.", "high": "Answer in full detail."}


class ReasoningSettings(Fields):
    """OpenAI's, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None
    exclude: Annotated[None, refused("Reasoning comes apart from the text.")] = None


class ThinkingSettings(Fields):
    """Anthropic's, which DeepSeek and GLM take in chat completions too."""

    type: str = ""
    budget_tokens: _Budget | None = None


class Dialogue(Body):
    reasoning_effort: str | None = None
    reasoning: ReasoningSettings = ReasoningSettings()
    thinking: ThinkingSettings | bool | None = None
    enable_thinking: bool | None = None  # Qwen
    think: bool | str | None = None  # Ollama, where it may be an effort
    thinking_budget: _Budget | None = None  # Qwen
    thinking_token_budget: _Budget | None = None  # vLLM
    thinking_budget_tokens: _Budget | None = None  # llama.cpp

    @cached_property
    def entries(self) -> Sequence[Entry]:
        return self.read_entries()

    @abstractmethod
    def read_entries(self) -> Sequence[Entry]: ...

    @abstractmethod
    def to_request(self) -> GenerationRequest:
        """All that goes into the prompt."""

    @property
    def efforts(self) -> list[str | None]:
        return [self.reasoning_effort, self.reasoning.effort]

    @property
    def effort(self) -> str | None:
        """The first that is a level. Any other word, such as `auto`, leaves it to the template."""
        words = (each.lower() for each in (*self.efforts, self.think) if isinstance(each, str))
        return next((word for word in words if word in EFFORTS), None)

    @property
    def thinks(self) -> bool | None:
        """It is off if any field says so."""
        thinking = self.thinking
        settings = [*self.efforts, self.reasoning.enabled, self.enable_thinking, self.think]
        settings += [thinking.type if isinstance(thinking, ThinkingSettings) else thinking]
        given = set(settings) - {None, ""}
        return given.isdisjoint(_REASONING_OFF) if given else None

    @property
    def reasoning_budget(self) -> int | None:
        budgets = [self.thinking_budget, self.thinking_token_budget, self.thinking_budget_tokens]
        budgets += [self.reasoning.max_tokens]
        if isinstance(self.thinking, ThinkingSettings):
            budgets += [self.thinking.budget_tokens]
        return min((each for each in budgets if each is not None and each >= 0), default=None)

    def request_with(self, verbosity: Verbosity = "medium", **fields: Any) -> GenerationRequest:
        """Open models know no `verbosity`, so the system message says it in words."""
        entries = list(self.entries)
        if note := _VERBOSITY_NOTES.get(verbosity):
            first_turn = next((n for n, e in enumerate(entries) if e.role != "system"), 0)
            entries.insert(first_turn, Entry("system", [note]))
        shared: dict[str, Any] = {
            "messages": conversation(message for entry in entries for message in entry.messages()),
            "thinking": self.thinks,
            "effort": self.effort,
            "reasoning_budget": self.reasoning_budget,
            "variables": self.chat_template_kwargs,
        }
        return GenerationRequest(**shared | fields)
