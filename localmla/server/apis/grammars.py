"""A regular expression or a grammar for the answer, by the names of llama.cpp, vLLM and SGLang."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from localmla.errors import InputError
from localmla.server.apis.fields import Fields, Json, Many, refused

_IN_ITS_OWN_FIELD = refused("Use the route's own field for JSON, such as `response_format`.")


class StructuredOutputs(Fields):
    """vLLM's."""

    regex: str = ""
    grammar: str = ""
    choice: Many[str] = []
    schema_: Annotated[None, _IN_ITS_OWN_FIELD] = Field(default=None, alias="json")
    json_object: Annotated[None, _IN_ITS_OWN_FIELD] = None
    structural_tag: Annotated[None, refused("Use `tools`.")] = None


class Grammars(Fields):
    regex: str = ""
    guided_regex: str = ""
    guided_choice: Many[str] = []
    grammar: str = ""
    grammar_string: str = ""
    guided_grammar: str = ""
    ebnf: str = ""
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @property
    def grammar_fields(self) -> Json:
        """As `GenerationRequest` takes them."""
        nested = self.structured_outputs
        choices = map(_any_of, (self.guided_choice, nested.choice))
        regexes = {self.regex, self.guided_regex, nested.regex, *choices} - {""}
        grammars = {self.grammar, self.grammar_string, self.guided_grammar, self.ebnf}
        grammars = (grammars | {nested.grammar}) - {""}
        if len(regexes) + len(grammars) > 1:
            raise InputError("A reply follows one regex, grammar or list of choices. Send one.")
        return {"regex": min(regexes, default=None), "grammar": min(grammars, default=None)}


def _any_of(texts: Sequence[str]) -> str:
    """Python's own escapes, such as that of a space, are not all valid in llguidance."""
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text) for text in texts)
    return f"(?:{'|'.join(escaped)})" if texts else ""
