"""The real model, from download to answer."""

import inspect
import textwrap

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import localmla
from localmla.chat.encoder import Encoder
from localmla.chat.messages import read_messages
from localmla.chat.request import GenerationRequest
from localmla.files import folder_bytes
from tests.support.chatting import processor_of
from tests.support.compare import divergence
from tests.support.granite import QUESTION, REPOSITORY

pytestmark = pytest.mark.granite
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def original():
    return snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors"])


def test_the_first_command_answers(granite_home, granite):
    answer = granite_home[1].json()
    assert "Paris" in answer["text"] and answer["finish_reason"] == "stop"
    assert answer["kernels"].startswith("Triton" if torch.cuda.is_available() else "C++")
    home = granite_home[0]  # other tests' prompts may be in its prefix cache by now
    kept_bytes = folder_bytes(home) - folder_bytes(home / "cache" / "prefixes-1")
    assert kept_bytes == folder_bytes(granite) < 822e6  # Q4_K_M's size


def test_the_prompt_is_that_of_transformers(granite, original):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (
        processor_of(granite).tokenize(GenerationRequest(messages=read_messages(MESSAGES)))
        == expected
    )


def test_int4_stays_near_the_original_in_prefill_and_in_decode(granite, original):
    tokens = Encoder(granite).tokenizer.encode(inspect.getsource(textwrap))[:256]
    reference = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0, 64:]
    with localmla.load(original, device="cpu") as model:
        assert divergence(model.logits(tokens)[64:], expected) < 0.002
    with localmla.load(granite) as model:
        prefill, decode = model.logits(tokens)[64:], model._engine.logits(tokens, 1)[64:]
    assert divergence(prefill, expected) < 0.06 and divergence(decode, expected) < 0.06
    assert divergence(decode, prefill) < 0.008
