"""A few of `benchmarks.fidelity`'s cases, on the real model."""

import json

import pytest

from tests.support import fidelity_cases as cases
from tests.support.fidelity import Model, is_valid

pytestmark = pytest.mark.granite


@pytest.fixture(scope="module")
def model(granite):
    model = Model(granite, threads=1)
    yield model
    model.engine.close()


def test_a_list_of_strings_holds_the_answer(model):
    reply = model.reply(
        cases.asking("Give four cities in Spain.", schema=cases.listing(cases.TEXT))
    )
    cities = json.loads(reply.text)
    assert len(cities) == 4 and {"Madrid", "Barcelona"} <= set(cities)


def test_the_order_of_a_tools_parameters_changes_no_argument(model):
    for request in list(cases.read_file_calls())[2::3]:
        [(_, arguments)] = model.reply(request).calls
        assert json.loads(arguments) == {"path": "notes.txt", "offset": 120, "limit": 30}


@pytest.mark.parametrize(
    "start", ["Extract the person: Zoë", "Extract the contact: Bo", "Move the"]
)
def test_a_reply_that_is_valid_without_the_grammar_is_the_same_with_it(start, model):
    requests = (*cases.answers(), *cases.calls())
    request = next(request for request in requests if request.messages[0].content.startswith(start))
    free = model.reply(request, free=True)
    assert is_valid(request, free) and model.reply(request).tokens == free.tokens
