"""Fill-in-the-middle."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.chat.infill import LineLimits
from localmla.chat.request import GenerationRequest, Snippet
from localmla.errors import InputError
from tests.support.chatting import answer, processor_for
from tests.support.tiny import CONTROLS, TEMPLATE

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GRANITE = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
DEEPSEEK = [f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")]


def processor_with(markers, folder):
    return processor_for(folder, TEMPLATE, controls=[*CONTROLS, *markers])


@pytest.mark.parametrize("markers", [QWEN, GRANITE, DEEPSEEK])
def test_the_markers_are_tokens_and_those_that_the_code_spells_are_text(markers, tmp_path):
    processor, (first, second, third) = processor_with(markers, tmp_path), markers[:3]
    tokens = processor.tokenize(GenerationRequest(prompt=f"a{third}", suffix="<|im_end|>b"))
    assert processor.detokenize(tokens) == f"{first}a{third}{second}<|im_end|>b{third}"
    names = {number: text for text, number in processor.tokenizer.added.items()}
    assert [names[token] for token in tokens if token in names] == [first, second, third]


@pytest.mark.parametrize(
    ("markers", "head"),
    [
        (QWEN, "<|repo_name|>project\n<|file_sep|>x.py\nx = 1<|file_sep|>current\n"),
        (GRANITE, "x.py\nx = 1\n\n"),
    ],
)
def test_other_files_come_first(markers, head, tmp_path):
    processor = processor_with(markers, tmp_path)
    request = GenerationRequest(prompt="a", suffix="", snippets=[Snippet("x.py", "x = 1")])
    assert processor.detokenize(processor.tokenize(request)) == head + "{}a{}{}".format(*markers)


def test_a_filling_ends_where_another_file_would_begin(tmp_path):
    processor, script = processor_with(QWEN, tmp_path), "x + 1<|file_sep|>y"
    filled = answer(processor, prompt="a", suffix="b", script=script)
    assert (filled.text, filled.done.reason) == ("x + 1", "stop")
    assert answer(processor, prompt="a", script=script).text == script


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ({"min_indent": 2}, "a\n\n  b\n"),
        ({"time_limit_s": 0}, "a\n"),
        ({"time_limit_s": 999}, None),
    ],
)
def test_a_filling_can_be_held_to_its_block_or_to_a_time(limit, text, tmp_path):
    script = "a\n\n  b\n c"
    reply = answer(processor_with(QWEN, tmp_path), prompt="a", suffix="", script=script, **limit)
    assert (reply.text, reply.done.reason) == ((text, "length") if text else (script, "stop"))


@settings(max_examples=60)
@given(st.lists(st.text(" \t\na", max_size=4), max_size=8), st.integers(0, 3))
def test_the_end_of_a_block_does_not_depend_on_the_tokens(pieces, indent):
    first, *others = ("".join(pieces) + "a").split("\n")
    kept = [first]
    for line in others:
        if line.strip() and len(line) - len(line.lstrip()) < indent:
            kept.append("")
            break
        kept.append(line)
    assert "".join(map(LineLimits(indent, None).add, [*pieces, "a"])) == "\n".join(kept)


@pytest.mark.parametrize(
    ("markers", "fields", "words"),
    [
        ([], {"prompt": "a"}, "no tokens for fill-in-the-middle"),
        (QWEN, {"prompt": [1]}, "prompt of text"),
        (QWEN, {}, "prompt of text"),
        (QWEN, {"prompt": "a", "echo": True}, "echoed"),
    ],
)
def test_a_gap_that_cannot_be_filled_is_refused(markers, fields, words, tmp_path):
    with pytest.raises(InputError, match=words):
        answer(processor_with(markers, tmp_path), suffix="b", **fields)
