"""A chunk of a prompt that only fills the cache leaves out the last layer's MLPs."""

from unittest import mock

from localmla import Token
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.engines import TEXT, answers
from tests.support.tiny import tiny, write_model


def reply_and_chunk_mlps(folder, **fields):
    engine = start_engine(Checkpoint(folder), Options("cpu", context=256, threads=1), Reporter())
    kernels, request = engine.runner.model.kernels, Request(TEXT[:50], 6, Sampling(0.0), **fields)
    with mock.patch.object(kernels, "add_feed_forward", wraps=kernels.add_feed_forward) as mlps:
        [events] = answers(engine, request)
    reply = [(event.token_id, event.logprobs) for event in events if isinstance(event, Token)]
    return reply, sum(len(call.args[0]) == 49 for call in mlps.call_args_list)


def test_the_reply_is_the_same_for_one_layer_less(tmp_path):
    write_model(tmp_path, config := tiny("granite"))
    reply, mlps = reply_and_chunk_mlps(tmp_path, logprobs=0)
    scored_reply, scored_mlps = reply_and_chunk_mlps(tmp_path, logprobs=0, scores_prompt=True)
    assert reply == scored_reply and len(reply) == 6
    assert (mlps + 1, scored_mlps) == (config["num_hidden_layers"],) * 2
