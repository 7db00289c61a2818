"""A regular expression or a grammar that a request brings, in llguidance's dialect of Lark."""

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from localmla.chat.constraints.rules import UnenforceableError
from localmla.chat.request import GenerationRequest


def given_grammar(request: GenerationRequest) -> str:
    if request.regex is not None:
        # As in a schema's patterns, `\d` and `\w` mean ASCII.
        return f"start: /(?:{regex_to_lark(request.regex, 'dw')})/"
    assert request.grammar is not None
    try:
        return str(any_to_lark(request.grammar))
    except RecursionError:
        raise UnenforceableError("it is nested too deeply") from None
    except Exception as error:  # the converter raises nothing narrower
        cause = " ".join(str(error).split())[:300]
        raise UnenforceableError(f"it is neither GBNF nor Lark ({cause})") from None
