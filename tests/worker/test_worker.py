"""The child process for real, and its loop around a stand-in for the network."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest

from localmla.chat.request import GenerationRequest, PromptTooLongError
from localmla.chat.updates import Accepted, Done, Progress, Scores, Text
from localmla.engine.cache.disk.store import Store, forget_chat
from localmla.engine.options import Options
from localmla.engine.request import Sampling
from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError
from localmla.reporting import Reporter
from localmla.store.runnable import Runnable
from localmla.worker import Worker, WorkerLostError, wire
from localmla.worker.loop import Loop
from tests.support.chatting import USER, Reply, processor_for, stand_in_engine
from tests.support.scripted import ScriptedRequest, ScriptedWorker
from tests.support.tiny import TEMPLATE

OPTIONS = Options("cpu", threads=1, context=4096, max_sequences=2, shares_context=True)
END = 258
ENDLESS = GenerationRequest(prompt="a", max_tokens=10**6, logit_bias={ord("A") - 33: 100})
pytestmark = pytest.mark.xdist_group("worker")


class Listener(Reporter):
    def __init__(self):
        self.heard = []

    def notice(self, text):
        self.heard.append(text)

    @contextlib.contextmanager
    def task(self, description, total):
        self.heard.append((description, total))
        yield self.heard.append


@pytest.fixture(scope="module")
def running(tiny_original, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("LOCALMLA_HOME", str(home := tmp_path_factory.mktemp("home")))
        listener = Listener()
        worker = runner.run(ScriptedWorker.start(Runnable(tiny_original), OPTIONS, listener))
        yield SimpleNamespace(worker=worker, run=runner.run, heard=listener.heard, home=home)
        runner.run(worker.close())
        assert not worker.alive and not psutil.pid_exists(worker.pid)


async def whole(worker, request):
    return Reply.of([update async for update in worker.generate(request)])


async def begun(worker, request):
    updates = worker.generate(request)
    while not isinstance(await anext(updates), Text):
        pass
    return updates


def test_loading_is_reported_and_a_chat_is_answered(running):
    worker, request = running.worker, ScriptedRequest(messages=[USER], script="<think>a</think>b語")
    assert running.heard == [("Loading", 3), 1, 1, 1] and worker.ready.context == 4096
    assert running.run(worker.defaults()) == (Sampling(), False, False)
    reply, tokens = running.run(whole(worker, request)), running.run(worker.tokenize(request))
    assert reply[:2] == ("a", "b語") and reply.updates[0] == Accepted(len(tokens))
    done = reply.done
    assert (done.reason, done.completion_tokens, done.reasoning_tokens) == ("stop", 8, 3)


def test_an_idle_worker_saves_a_chat_that_can_then_be_forgotten(running, monkeypatch):
    monkeypatch.setenv("LOCALMLA_HOME", str(running.home))
    store, prompt = Store(), [9, 8, 7] * 100
    before = store.usage().tokens
    running.run(whole(running.worker, GenerationRequest(prompt=prompt, max_tokens=1, chat_id="a")))
    deadline_s = time.monotonic() + 60
    while store.usage().tokens != before + len(prompt):
        assert time.monotonic() < deadline_s
        time.sleep(0.01)
    forget_chat("a")
    assert store.usage().tokens == before


def test_refusals_cross_the_pipe_and_harm_nothing(running):
    with pytest.raises(PromptTooLongError) as refusal:
        running.run(whole(running.worker, GenerationRequest(prompt=[1] * 5000)))
    assert (refusal.value.prompt_tokens, refusal.value.context) == (5000, 4096)
    deep = {}
    for _ in range(10**5):
        deep = {"items": deep}
    with pytest.raises(InputError, match="nested"):
        running.run(whole(running.worker, GenerationRequest(messages=[USER], schema=deep)))
    assert running.run(running.worker.tokenize(GenerationRequest(prompt="a"), bos=False)) == [
        ord("a") - 33
    ]


def test_the_longest_chain_of_references_fits_the_stack(running):
    def link(number):
        schema = {"$ref": f"#/$defs/{number + 1}"}
        for _ in range(9):
            schema = {"items": schema}
        return schema

    schema = {"$ref": "#/$defs/0", "$defs": {**{str(n): link(n) for n in range(999)}, "999": {}}}
    with pytest.raises(InputError, match="cannot be enforced"):
        running.run(whole(running.worker, GenerationRequest(prompt="a", schema=schema)))


@pytest.mark.parametrize(("max_tokens", "written"), [(0, []), (1, ["<|im_end|>"])])
@pytest.mark.parametrize("prompt", ["aé", [64, 127, 102]], ids=["text", "ids"])
def test_a_prompt_is_echoed_and_scored(running, prompt, max_tokens, written):
    request = GenerationRequest(
        prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, logit_bias={END: 100}
    )
    reply = running.run(whole(running.worker, request))
    scored = [update for update in reply.updates if isinstance(update, Scores)]
    read = [token for update in scored if update.of_prompt for token in update.tokens]
    assert reply.updates[0].echo == "aé" == b"".join(token.data for token in read).decode()
    assert (read[0].logprob is None) == (prompt != "aé")  # a text is given a BOS, unseen
    assert all(token.logprob <= token.top[0].logprob < 0 for token in read[1:])
    assert [update.tokens[0].text for update in scored if not update.of_prompt] == written
    assert (reply.text, reply.done.completion_tokens) == ("", max_tokens)


def test_a_reader_that_lags_holds_nobody_up_and_one_that_leaves_frees_its_pages(running):
    async def scene(worker):
        lagging = await begun(worker, ENDLESS)
        assert (await whole(worker, ScriptedRequest(prompt="b", script="Fine."))).text == "Fine."
        assert (await worker.figures()).load.running == 1
        await lagging.aclose()
        load = (await worker.figures()).load
        assert (load.running, load.waiting, load.used_pages) == (0, 0, 0)

    running.run(scene(running.worker))


def test_a_running_reply_is_retuned(running):
    async def scene(worker):
        request = GenerationRequest(prompt="a", max_tokens=3000, logit_bias={32: 100, 33: 80})
        updates = await begun(worker, request)
        worker.retune(request, Sampling(frequency_penalty=40), 3000)
        while "B" not in (await anext(updates)).text:
            pass
        worker.retune(request, Sampling(), 1)
        assert [update async for update in updates][-1].completion_tokens < 3000

    running.run(scene(running.worker))


def test_an_idle_worker_sleeps_and_ignores_the_terminals_signals(running):
    child = psutil.Process(running.worker.pid)
    assert os.getsid(child.pid) != os.getsid(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        child.send_signal(number)
    assert running.run(whole(running.worker, ScriptedRequest(prompt="a", script="b"))).text == "b"

    def activity():
        return child.num_ctx_switches(), child.cpu_times(), running.run(asyncio.sleep(0.2))

    assert any(activity() == activity() for _ in range(10))


def test_a_worker_that_does_not_read_holds_up_only_its_own_requests(running):
    async def scene(worker):
        os.kill(worker.pid, signal.SIGSTOP)
        try:
            tokens = asyncio.create_task(worker.tokenize(GenerationRequest(prompt=[300] * 10**6)))
            await asyncio.sleep(0.05)  # the request is sent by now, and is more than a socket holds
            assert not tokens.done()
        finally:
            os.kill(worker.pid, signal.SIGCONT)
        assert await tokens == [300] * 10**6

    running.run(scene(running.worker))


def test_a_crash_is_an_error_for_every_open_request(tiny_original):
    async def scene():
        worker = await Worker.start(Runnable(tiny_original), OPTIONS, Reporter())
        streams = [await begun(worker, ENDLESS) for _ in range(2)]
        os.kill(worker.pid, signal.SIGKILL)
        for updates in [*streams, worker.generate(ENDLESS)]:
            with pytest.raises(WorkerLostError, match="killed"):
                _ = [update async for update in updates]
        assert not worker.alive
        await worker.close()

    asyncio.run(scene())


def test_a_load_that_fails_or_is_cancelled_leaves_no_process(tmp_path):
    async def scene():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Worker.start(Runnable(tmp_path), OPTIONS, Reporter()), 0.05)
        with pytest.raises(ModelError, match=r"config\.json"):
            await Worker.start(Runnable(tmp_path), OPTIONS, Reporter())

    before = psutil.Process().children()
    asyncio.run(scene())
    assert psutil.Process().children() == before


PARENT = """
import asyncio, pathlib, sys
from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.store.runnable import Runnable
from localmla.worker import Worker

async def main():
    worker = await Worker.start(Runnable(pathlib.Path(sys.argv[1])), Options("cpu", 1), Reporter())
    await worker.figures()
    print(worker.pid, "torch" in sys.modules, flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


def test_it_dies_with_a_parent_that_is_killed_and_never_needed_torch(tiny_original):
    command = [sys.executable, "-c", PARENT, tiny_original]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        pid, has_torch = parent.stdout.readline().split()
        child = psutil.Process(int(pid))
        parent.kill()
    assert has_torch == "False"
    for _ in range(300):  # nobody may be there to reap it
        if psutil.wait_procs([child], 0.1)[0] or child.status() == psutil.STATUS_ZOMBIE:
            return
    child.kill()
    pytest.fail("The worker has outlived its parent.")


class Rig:
    """The loop on this thread. `at_step` is called with each step's number, before it runs."""

    def __init__(self, folder, at_step):
        self.processor, self.engine = processor_for(folder, TEMPLATE), stand_in_engine(lambda _: 64)
        self.inbox, self.batches, self.steps = SimpleQueue(), [], 0
        launch = self.engine.runner.launch

        def counted(step):
            self.steps += 1
            at_step(self)
            return launch(step)

        self.engine.runner.launch = counted

    def send(self, batch):
        self.batches.append(batch)
        if any(number == 0 and isinstance(said, Done | Exception) for number, said in batch):
            self.inbox.put((0, wire.Stop()))

    def run(self, *commands):
        """Until the request with the number 0 has ended."""
        for command in commands:
            self.inbox.put(command)
        Loop(self.processor, self.engine, self, self.inbox).run()

    def answers(self, number):
        return [said for batch in self.batches for own, said in batch if own == number]


@pytest.mark.parametrize("last_step", [1, 5], ids=["prefill", "decode"])
def test_a_cancel_stops_the_work_within_one_step(tmp_path, last_step):
    def at_step(rig):
        if rig.steps == last_step:
            rig.inbox.put((1, wire.Cancel()))
            rig.inbox.put((0, wire.Submit(GenerationRequest(prompt=""))))

    rig = Rig(tmp_path, at_step)
    rig.run((1, wire.Submit(GenerationRequest(prompt="Hello"))))
    assert rig.steps == last_step and rig.engine.load().used_pages == 0


def test_a_stream_runs_on_while_a_request_is_prepared_and_its_tokens_go_in_batches(tmp_path):
    rig, released = Rig(tmp_path, lambda _: None), threading.Event()
    rig.processor.tokenize = lambda *_: released.wait(60)
    rig.run(
        (1, wire.Tokenize(ENDLESS, True)),
        (0, wire.Submit(GenerationRequest(prompt="a", max_tokens=500))),
    )
    assert not rig.answers(1)
    released.set()
    assert Reply.of(rig.answers(0)).text == "a" * 500 and len(rig.answers(0)) < 250
    assert [type(update) for update in rig.answers(0)[:2]] == [Accepted, Progress]


def test_a_limit_is_raised_even_before_the_reply_has_begun(tmp_path):
    rig = Rig(tmp_path, lambda _: None)
    rig.run(
        (0, wire.Submit(GenerationRequest(prompt="a", max_tokens=2))),
        (0, wire.Retune(Sampling(1.5), 7)),
    )
    assert Reply.of(rig.answers(0)).text == "a" * 7


def test_a_step_that_fails_tells_its_requests_why(tmp_path):
    def at_step(rig):
        if rig.steps == 3:
            raise ResourceError("The GPU ran out of memory.")

    rig = Rig(tmp_path, at_step)
    rig.run((0, wire.Submit(GenerationRequest(prompt="a"))))
    assert Reply.of(rig.answers(0)[:-1]).text == "aa"
    assert isinstance(rig.answers(0)[-1], ResourceError)


def test_a_bug_in_one_request_ends_only_that_one(tmp_path, capsys):
    rig = Rig(tmp_path, lambda _: None)
    rig.run((0, wire.Submit(GenerationRequest(messages=[None]))))
    assert type(rig.answers(0)[0]) is LocalmlaError and "Traceback" in capsys.readouterr().err
