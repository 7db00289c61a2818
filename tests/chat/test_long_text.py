"""A long text is tokenized in windows: exactly as at once, and in little memory."""

import asyncio
import inspect
import random
import textwrap

import psutil
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from localmla.chat import tokenizer, windows
from localmla.chat.messages import MAX_PROMPT_CHARACTERS
from localmla.chat.request import ChatMessage, GenerationRequest, PromptTooLongError
from localmla.checkpoint.settings import Settings
from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.sizes import MIB
from localmla.store.runnable import Runnable
from localmla.worker import Worker
from tests.support.chatting import CONTEXT, USER, answer, processor_for
from tests.support.tiny import TEMPLATE

SOURCE = inspect.getsource(textwrap)
UNITS = [" ", "\n", "a", "ab", "7", "-", "語", "😀", "e\u0301", "<|im_end|>", " \n"]


def trained(kind):
    trainee = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        trainee.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.NFC()])
    else:
        digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainee.pre_tokenizer = pre_tokenizers.Sequence([digits, as_bytes])
        trainee.post_processor = processors.ByteLevel(trim_offsets=True)
    corpus = [*SOURCE.splitlines(), *(unit * 24 for unit in UNITS * 20)]
    options = {"vocab_size": 700, "special_tokens": ["<|im_end|>"], "show_progress": False}
    trainee.train_from_iterator(corpus, trainers.BpeTrainer(**options))
    return trainee


def mixed_text(chance):
    """Code, and runs of one unit, of which many cross a seam or fill a window."""
    parts = []
    for _ in range(12):
        start = chance.randrange(len(SOURCE))
        parts += [SOURCE[start : start + chance.randrange(3000)]]
        parts += [chance.choice(UNITS) * chance.choice([1, 5, 300, 1001, 5000])]
    return "".join(parts)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_windows_give_the_tokens_of_the_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "_LONGEST_IN_ONE_CALL", 0)
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 2000)
    (whole := trained(kind)).save(str(tmp_path / "tokenizer.json"))
    ours = tokenizer.open_tokenizer(tmp_path, Settings({}, "config"))
    for seed in range(15):
        text = mixed_text(random.Random(seed))
        assert ours.encode(text) == whole.encode(text, add_special_tokens=False).ids, seed


def test_four_long_counts_at_once_take_little_memory_and_give_it_back(tiny_original):
    text = (SOURCE * 30)[:400_000]

    async def scene():
        worker = await Worker.start(
            Runnable(tiny_original), Options("cpu", 1, context=256), Reporter()
        )
        child = psutil.Process(worker.pid)
        frame = await worker.count_tokens(GenerationRequest(messages=[ChatMessage("user")]))
        sizes = [child.memory_info().rss]
        request = GenerationRequest(messages=[ChatMessage("user", text)])
        counting = asyncio.gather(*(worker.count_tokens(request) for _ in range(4)))
        while not (await asyncio.wait([counting], timeout=0.01))[0]:
            sizes.append(child.memory_info().rss)
        kept = (await worker.figures()).ram_bytes - sizes[0]
        await worker.close()
        assert counting.result() == [frame + len(text.encode())] * 4
        assert max(sizes) - sizes[0] < 50 * MIB and kept < 25 * MIB

    asyncio.run(scene())


def test_a_chat_past_the_limit_on_characters_is_too_long_for_the_context(tmp_path):
    messages = [USER, ChatMessage("tool", "a" * MAX_PROMPT_CHARACTERS)]
    with pytest.raises(PromptTooLongError) as refusal:
        answer(processor_for(tmp_path, TEMPLATE), messages=messages)
    assert refusal.value.is_estimate and refusal.value.prompt_tokens > refusal.value.context
    assert refusal.value.context == CONTEXT
