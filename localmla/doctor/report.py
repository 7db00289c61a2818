"""What has been found so far."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from localmla.errors import LocalmlaError


class Finding(NamedTuple):
    kind: Literal["wrong", "slow", "note"]
    text: str  # the cause, and then the fix


@dataclass
class Report:
    rows: list[tuple[str, str]] = field(default_factory=list)  # for people
    facts: dict[str, Any] = field(default_factory=dict)  # for programs
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.kind != "wrong" for finding in self.findings)

    def add(self, title: str, text: str, **facts: Any) -> None:
        self.rows.append((title, text))
        self.facts |= facts

    def wrong(self, text: str) -> None:
        self.findings.append(Finding("wrong", text))

    def slow(self, text: str) -> None:
        self.findings.append(Finding("slow", text))

    def note(self, text: str) -> None:
        self.findings.append(Finding("note", text))

    @contextlib.contextmanager
    def checking(self, what: str, fix: str) -> Iterator[None]:
        """On a broken machine anything may fail, and the other checks must still run."""
        try:
            yield
        except LocalmlaError as error:
            self.wrong(str(error))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            self.wrong(f"The check of {what} failed ({type(error).__name__}: {cause}). {fix}")
