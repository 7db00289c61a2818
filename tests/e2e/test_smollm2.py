"""A second real model, dense and with a template that is not Granite's, through every front."""

import inspect
import textwrap

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import localmla
from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.server.support import Port
from tests.support import cli
from tests.support.compare import divergence, error
from tests.support.serving import serving
from tests.support.terminal import Terminal
from tests.support.tiny import logits_of

pytestmark = pytest.mark.xdist_group("smollm2")
NAME, REPOSITORY = "smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SMALL = ("--threads", 1, "--context", 512)


@pytest.fixture(scope="module")
def original():
    return snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def pulled_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("smollm2")
    cli.localmla("pull", NAME, "--json", home=home, timeout_s=900).json()
    return home


def test_run(pulled_home, original):
    answer = cli.localmla("run", NAME, QUESTION, *SMALL, "--json", home=pulled_home).json()
    assert "Paris" in answer["text"] and answer["finish_reason"] == "stop"
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert answer["prompt_tokens"] == len(prompt)


def test_chat(pulled_home, monkeypatch):
    monkeypatch.setenv("LOCALMLA_HOME", str(pulled_home))
    with Terminal(NAME, *SMALL) as terminal:
        terminal.wait_for(NAME)
        terminal.type(f"{QUESTION}\r")
        terminal.wait_for("Paris")


def test_serve(pulled_home):
    with serving(NAME, *SMALL, variables=cli.environment(pulled_home)) as server:
        port = Port(server.port)
        [choice] = port.openai.chat.completions.create(model=NAME, messages=MESSAGES).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        message = port.anthropic.messages.create(model=NAME, messages=MESSAGES, max_tokens=200)
        assert message.content[0].text == choice.message.content


def test_logits_are_those_of_transformers(pulled_home, original, tmp_path):
    [int4] = pulled_home.glob("models/*/int4")
    tokens = Encoder(int4).tokenizer.encode(inspect.getsource(textwrap))[:100]
    reference = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    expected = logits_of(reference, tokens)
    reference.save_pretrained(tmp_path)
    engine = start_engine(Checkpoint(tmp_path), Options("cpu", 1, context=128), Reporter())
    found = engine.logits(tokens, prompt_tokens=90)
    assert error(found[:90], expected[:90]) < 1e-4 and error(found[90:], expected[90:]) < 1e-4
    with localmla.load(int4, device="cpu", threads=1, context=128) as model:
        assert divergence(model.logits(tokens), expected) < 0.2
