"""The n-gram table is read by rows, from wherever it lies. Its maths is in test_families.py."""

import math
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from localmla.checkpoint.ngram_shards import hash_constants
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.engine.engine import Engine
from localmla.engine.events import Token
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.model.loading import open_ngram_table
from localmla.engine.model.ngram_table import NgramTable
from localmla.engine.model.stream_layer import StreamLayer
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.assembly import Weights, gpu_parts
from localmla.engine.runner.cuda_graphs import CudaGraphExecutor
from localmla.engine.runner.runner import Runner
from localmla.engine.startup import start_engine
from localmla.errors import ModelError
from localmla.reporting import Reporter
from localmla.store.catalogue import catalogue
from localmla.store.tables import table_bytes_at, table_bytes_of
from tests.support.cli import localmla_here
from tests.support.cuda import FakeCuda
from tests.support.engines import TEXT, answers, tokens_of
from tests.support.gguf_cases import FIXTURES
from tests.support.gguf_files import Contents
from tests.support.gguf_shapes import write_random_gguf
from tests.support.published import SHAPES
from tests.support.sources import inventory_of, micro, write_folder
from tests.support.tiny import write_tokenizer

SHAPE = "qwen3.8-flash-next"
CONFIG = micro(SHAPE, vocab_size=261, num_hidden_layers=2, full_attention_interval=2)
SHARDS = inventory_of(CONFIG).ngram_table(0)
MODULE = SHARDS[0].name.rpartition(".")[0]


def folder_with(folder, change):
    tensors = load_file(path := write_folder(folder, CONFIG) / "model.safetensors")
    change(tensors)
    save_file(tensors, path)
    write_tokenizer(folder)
    return folder


def as_published_in_fp8(tensors):
    for name in (f"{shard.name}.weight" for shard in SHARDS):
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    tensors[f"{MODULE}.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)


def check_rows(source):
    whole = torch.cat([source.matrix(entry).expand() for entry in source.inventory.ngram_table(0)])
    numbers = np.random.default_rng(0).integers(len(whole), size=(5000, 1))  # for several readers
    assert torch.equal(
        torch.from_numpy(open_ngram_table(source).read(numbers)), whole[numbers[:, 0]]
    )


def test_the_published_hash():
    ngrams = inventory_of(SHAPES[SHAPE]).architecture.ngrams
    assert ngrams.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (ngrams.head_rows[0], ngrams.head_offsets[-1]) == (20_000_003, 300_001_275)


@pytest.mark.parametrize("change", [dict, as_published_in_fp8], ids=["floats", "fp8"])
def test_a_table_keeps_its_bytes_through_quantizing(change, tmp_path):
    source = Checkpoint(folder_with(tmp_path / "source", change))
    localmla_here(
        "quantize", source.folder, "--out", tmp_path / "out", "--no-calibrate", "--json"
    ).json()
    for each in (source, model := Checkpoint(tmp_path / "out")):
        check_rows(each)
    assert all(torch.equal(model.matrix(e).codes, source.matrix(e).codes) for e in SHARDS)


@pytest.mark.parametrize("element", ["q4_0", "iq4_nl"])
def test_a_table_in_one_of_ggmls_types(element, tmp_path):
    check_rows(Checkpoint(write_random_gguf(CONFIG, tmp_path / "model.gguf", "q4_0", element)))


def test_only_the_rows_of_the_tokens_are_read_and_a_later_chunks_ahead(tmp_path, monkeypatch):
    source, events = Checkpoint(write_folder(tmp_path, CONFIG)), []
    matrix, read = source.matrix, NgramTable.read
    source.matrix = lambda entry: pytest.fail("loaded") if entry.role == "table" else matrix(entry)
    engine = start_engine(source, Options("cpu", 1, context=256, speculate="off"), Reporter())
    monkeypatch.setattr(NgramTable, "read", lambda t, n: events.append(("read", n)) or read(t, n))
    monkeypatch.setattr(NgramTable, "read_ahead", lambda _, n: events.append(("ahead", n)))
    answers(engine, Request(list(range(200)), 3))
    assert sum(numbers.size for kind, numbers in events if kind == "read") == 202
    ahead = [place for place, (kind, _) in enumerate(events) if kind == "ahead"]
    assert ahead
    for place in ahead:
        following = events[place + 1][1]
        assert np.array_equal(events[place][1][: len(following)], following)


@pytest.fixture
def in_graphs_and_plain(tmp_path):
    """Two engines. The first runs as on a GPU, and its table enters before the second layer."""
    write_folder(tmp_path, micro(SHAPE, vocab_size=261, num_hidden_layers=3, ple_layer_ids=[2]))
    options = Options("cpu", 1, context=256, speculate="off")
    plain, cuda = start_engine(Checkpoint(tmp_path), options, Reporter()), FakeCuda()
    weights, plan = Weights(plain.runner.model.decoder), plain.plan
    eager, _ = gpu_parts(weights, plan, CpuKernels(1), cuda, None, options, Reporter())
    return Engine(Runner(plan, eager, CudaGraphExecutor(eager, cuda, plan, None))), plain


def test_a_graphs_first_layer_is_launched_before_the_rows_are_read(
    in_graphs_and_plain, monkeypatch
):
    request = Request(TEXT[:9], 6, Sampling(1.0, seed=1), logprobs=0, keep_routing=True)
    graphs, plain = in_graphs_and_plain
    [expected], order, read, enter = answers(plain, request), [], NgramTable.read, StreamLayer.enter
    monkeypatch.setattr(NgramTable, "read", lambda *a: order.append("read") or read(*a))
    monkeypatch.setattr(StreamLayer, "enter", lambda *a: order.append("layer") or enter(*a))
    assert answers(graphs, request)[0][:-1] == expected[:-1]
    assert order[-20:] == ["layer", "read", "layer", "layer"] * 5


def test_a_read_that_fails_between_two_graphs_ends_only_that_reply(in_graphs_and_plain, tmp_path):
    (graphs, plain), file = in_graphs_and_plain, tmp_path / "model.safetensors"
    events, whole = graphs.events(graphs.submit(Request(TEXT[:9], 50))), file.read_bytes()
    next(event for event in events if isinstance(event, Token))
    os.truncate(file, 100)
    with pytest.raises(ModelError, match=r"n-gram table.*cut short"):
        list(events)
    file.write_bytes(whole)
    replies = (answers(engine, Request(TEXT[:9], 5))[0] for engine in (graphs, plain))
    assert tokens_of(next(replies)) == tokens_of(next(replies))


def test_a_table_is_not_counted_as_memory(tmp_path):
    numbers = sum(math.prod(shard.shape) for shard in SHARDS)
    folder = folder_with(tmp_path / "fp8", as_published_in_fp8)
    file = write_random_gguf(CONFIG, tmp_path / "model.gguf", "q4_0", "q8_0")
    assert table_bytes_at(folder) == numbers + 2  # with its scale
    assert table_bytes_at(file) == numbers * 34 // 32
    assert table_bytes_at(tmp_path / "absent") == table_bytes_at(FIXTURES / "granite.gguf") == 0
    published = table_bytes_of(Settings(SHAPES[SHAPE], SHAPE), {})
    assert round(published / 1e9) == catalogue()[SHAPE].table_gb
    offers = localmla_here("list", "--vram", "12GiB", "--ram", "80GiB", "--json").json()
    assert {one["name"]: one["runs"] for one in offers["available"]}[SHAPE] == "in VRAM and RAM"


def test_a_file_that_is_cut_short_later_is_named(tmp_path):
    table = open_ngram_table(Checkpoint(write_folder(tmp_path, CONFIG)))
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(ModelError, match=r"n-gram table.*cut short"):
        table.read(np.zeros((1, 1), np.int64))


def test_another_hash_than_the_configs_is_refused(tmp_path):
    name, numbers = next(iter(hash_constants(inventory_of(CONFIG)).items()))
    rounded = {name: torch.tensor(numbers).float().long()}
    with pytest.raises(ModelError, match="layer_multipliers is not what the config implies"):
        Checkpoint(folder_with(tmp_path / "model", lambda tensors: tensors.update(rounded)))
    file = Contents.read(FIXTURES / "qwen4.gguf")
    file = file.changed({"qwen4exp.ple.layer_multipliers": [3, 5, 7]}).write(tmp_path / "a.gguf")
    with pytest.raises(ModelError, match="layer_multipliers"):
        Checkpoint(file)
