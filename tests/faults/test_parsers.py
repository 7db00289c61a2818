"""Whatever our parsers are given, they make sense of it or raise an error of our own."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from localmla.chat.markups import choose_markup
from localmla.chat.reply import Outline, ReplyParser
from localmla.chat.request import ChatMessage, GenerationRequest
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.opening import open_source
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import open_file
from localmla.errors import InputError, LocalmlaError, ModelError
from localmla.sizes import parse_size
from localmla.store.home import Slot
from localmla.store.names import local_name, parse_name, resolve_source
from tests.faults.support import (
    EVERY_FORMAT,
    NAME,
    add_tokenizer,
    cut,
    flip,
    mutated,
    seeded,
    worked,
)
from tests.support.chatting import CLOCK, WEATHER, WRITTEN, Reply, processor_of, template_for
from tests.support.cli import localmla_here
from tests.support.hub import Files
from tests.support.published import SHAPES
from tests.support.sources import (
    CASES,
    FIXTURES,
    GGUF_MODELS,
    OUTPUT,
    PACKED_MODEL,
    fixture_tensors,
    micro,
    read_all,
    write_folder,
)


def soup(pieces, random, most=8):
    return "".join(random.choices(pieces, k=random.randint(0, most)))


@seeded(2)
def test_configs(random, tmp_path):
    for _ in range(20):
        config = {**SHAPES[random.choice(sorted(SHAPES))], "num_hidden_layers": 2}
        (tmp_path / "config.json").write_text(json.dumps(mutated(mutated(config, random), random)))
        worked(localmla_here("plan", tmp_path, "--vram", "8g", "--ram", "64g"))


@seeded(2)
def test_manifests(random, tmp_path):
    folder = shutil.copytree(EVERY_FORMAT, tmp_path / "model")
    manifest = json.loads((folder / "localmla.json").read_text())
    for _ in range(15):
        (folder / "localmla.json").write_text(json.dumps(mutated(manifest, random)))
        for arguments in (["show"], ["verify"], ["plan", "--vram", "8g"]):
            worked(localmla_here(*arguments, folder))


@seeded(1)
def test_chat_files(random, tmp_path):
    (add_tokenizer(tmp_path) / "config.json").write_text("{}")
    generation = {"do_sample": True, "temperature": 0.5, "top_k": 3, "eos_token_id": [258]}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    for path in sorted(tmp_path.glob("*.json")) * 40:
        whole = path.read_text()
        path.write_text(json.dumps(mutated(json.loads(whole), random)))
        with contextlib.suppress(LocalmlaError):
            processor = processor_of(tmp_path)
            generation = processor.prepare(
                GenerationRequest(messages=[ChatMessage("user", "Hi \N{SNOWMAN}")])
            )
            assert isinstance(processor.tokenizer.decode(generation.engine_request.prompt), str)
        path.write_text(whole)


@seeded(2)
def test_packed_weights(random, tmp_path):
    for _ in range(30):
        case = random.choice(sorted(CASES))
        config, tensors = CASES[case]["config"], fixture_tensors(case)
        if random.random() < 0.5:
            config = mutated(config, random)
        else:
            tensor = tensors.pop(name := random.choice(sorted(tensors)))
            shape = [random.choice([0, 1, 2, *tensor.shape]) for _ in range(random.randrange(4))]
            dtype = random.choice([tensor.dtype, tensor.dtype, torch.uint8, torch.float64])
            tensors[name] = torch.ones(random.choice([shape, tensor.shape]), dtype=dtype)
        with contextlib.suppress(ModelError):
            write_folder(tmp_path, {**PACKED_MODEL, "quantization_config": config}, tensors)
            assert read_all(Checkpoint(tmp_path))


@seeded(1)
def test_safetensors_headers(random, tmp_path):
    header = {
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "none": {"dtype": "U8", "shape": [0, 2, 2], "data_offsets": [24, 24]},
    }
    for _ in range(500):
        text = json.dumps(mutated(header, random)).encode()
        (path := tmp_path / "a.safetensors").write_bytes(
            len(text).to_bytes(8, "little") + text + bytes(24)
        )
        with contextlib.suppress(ModelError):
            assert all(each.read(...).shape == each.shape for each in open_file(path).values())


@seeded(1)
def test_pickles(random, tmp_path):
    path = write_folder(tmp_path, micro("mixtral")) / "model.safetensors"
    torch.save({n: t.clone() for n, t in load_file(path).items()}, tmp_path / "pytorch_model.bin")
    path.unlink()
    whole = (path := tmp_path / "pytorch_model.bin").read_bytes()
    for _ in range(60):
        head, middle, tail = whole[:3000], whole[3000:-2000], whole[-2000:]
        damaged = flip(head, random) + middle + tail, head + middle + flip(tail, random)
        path.unlink()  # the last one may still be mapped
        path.write_bytes(random.choice([*damaged, cut(whole, random)]))
        with contextlib.suppress(ModelError):
            assert read_all(Checkpoint(tmp_path))


@seeded(3)
def test_gguf_headers(random, tmp_path):
    path = random.choice(sorted(set(FIXTURES.glob("*.gguf")) - set(FIXTURES.glob("*-of-*"))))
    base = write_folder(tmp_path / "base", GGUF_MODELS[path.stem.partition("-q4")[0]])
    whole = path.read_bytes()
    end = max(whole.index(name.encode()) for name in open_gguf(path).header.tensors) + 100
    for _ in range(25):
        (damaged := tmp_path / "a.gguf").write_bytes(flip(whole[:end], random) + whole[end:])
        with contextlib.suppress(ModelError):
            assert read_all(open_source(damaged, base, to_convert=True))


@seeded(1)
def test_adapters(random, tmp_path):
    base = write_folder(tmp_path / "base", PACKED_MODEL)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    settings |= {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"o_proj": 4}, "use_rslora": True}
    shapes = {"A": (2, OUTPUT.shape[1]), "B": (OUTPUT.shape[0], 2)}
    factors = {
        f"base_model.model.{OUTPUT.name}.lora_{side}.weight": torch.ones(shape)
        for side, shape in shapes.items()
    }
    torch.save(factors, tmp_path / "adapter_model.bin")
    for changed in (settings, *(mutated(settings, random) for _ in range(40))):
        (tmp_path / "adapter_config.json").write_text(json.dumps(changed))
        with contextlib.suppress(*[ModelError] * (changed is not settings)):
            assert read_all(open_source(tmp_path, base))


@seeded(1)
@pytest.mark.parametrize("family", WRITTEN)
def test_tool_markup(family, random):
    """A reply is never an error, and what is sent on can be encoded."""
    markup, written = choose_markup(template_for(family)), WRITTEN[family]
    odd = [
        *"\"'\\{}[](),:=<>\n\0",
        "[" * 3000,
        "9" * 5000,
        "1e999",
        "NaN",
        r"\ud800",
        r"\u",
        "None",
    ]
    for _ in range(30):
        said = written
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(said) + 1)
            said = said[:at] + soup([*odd, *markup.thought], random, 2) + said[at:]
        parser = ReplyParser(Outline(markup=markup, calls="many", tools=(WEATHER, CLOCK)))
        at = random.randrange(len(said))
        reply = Reply.of(parser.add(said[:at]) + parser.add(said[at:], last=True))
        assert json.dumps(reply[:3], ensure_ascii=False).encode()


@seeded(1)
def test_sizes(random):
    pieces = [*"0189.,-+e %kMgTiB\n\0\N{ARABIC-INDIC DIGIT THREE}\N{KELVIN SIGN}\u0131", "9" * 400]
    for _ in range(5000):
        with contextlib.suppress(InputError):
            assert 0 <= parse_size(soup(pieces, random, 5), 1000) < 2**90


@seeded(1)
def test_no_name_leads_out_of_the_home(random, home, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    pieces = [*"aaa_-./:\\\0\n ~*", "..", "../", "--", "a/b", "local/", ".gguf", "\u2215", "a" * 95]
    slots = []
    for _ in range(1500):
        name = soup(pieces, random, 5)
        for parse in (parse_name, resolve_source):
            with contextlib.suppress(LocalmlaError):
                slots.append(parse(name))
        slots += [local_name(Path(name.replace("\0", ""))), Slot("a").in_scheme(name)]
    folders = {Path(os.path.normpath(slot.folder)) for slot in slots if isinstance(slot, Slot)}
    assert len(folders) > 50 and {folder.parents[1] for folder in folders} == {home / "models"}


@pytest.mark.parametrize("name", ["..", ".", "", "../outside", "/", "a\0b", "a" * 999, "\ud800"])
def test_no_shard_leads_out_of_its_folder(name, source, hub, tmp_path, home, monkeypatch):
    """Not even if the hub lists it."""
    folder = shutil.copytree(source, tmp_path / "model")
    shutil.copy(next(folder.glob("*.safetensors")), tmp_path / "outside")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    files = Files(folder)
    files.names = [*files.names(), name].copy
    monkeypatch.setitem(hub.repositories, NAME, files)
    for model in (folder, NAME):
        assert "files beside it" in localmla_here("pull", model).refusal()
    assert not list(home.glob("models/*"))
