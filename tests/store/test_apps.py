"""The models that Ollama, LM Studio, llama.cpp and the hub's cache hold."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import localmla
from localmla.checkpoint.shards import OpenFile
from localmla.cli.completion import any_model
from localmla.server.names import Names
from localmla.store.apps import reading
from localmla.store.home import Slot
from localmla.store.names import held_models, resolve
from tests.store.support import NAME, answer, listed, prompt_tokens, pull, rm
from tests.support.apps import LIBRARY, model, put, write
from tests.support.cli import localmla_here
from tests.support.gguf_files import Contents
from tests.support.hub import REPOSITORY


@pytest.fixture
def apps(hub, apps):
    """After the hub, which sets HF_HOME."""
    return apps


def held():
    return {one["name"]: one for one in localmla_here("list", "--json").json()["held"]}


def path_of(name):
    return Path(localmla_here("show", name, "--json").json()["path"])


def test_each_apps_model_runs_in_place_by_its_own_name(apps, hub, home):
    apps.ollama("qwen3/30b", model(1))
    apps.lm_studio("lmstudio-community/Tiny-GGUF/Tiny-Q4_K_M.gguf", model(2), parts=2)
    apps.hub("unsloth/Tiny-GGUF", "UD-Q4_K_XL/Tiny-UD-Q4_K_XL.gguf", model(3), parts=2)
    cache = apps.home / ".cache/llama.cpp"
    write(model(4), cache / "ggml-org_Tiny_x-GGUF_Tiny-Q8_0.gguf")
    put(cache / "manifest=ggml-org=Tiny_x-GGUF=latest.json", "{}")
    names = {
        "qwen3:30b": (1, "ollama rm qwen3:30b"),
        "tiny@q4_k_m": (2, "under My Models"),
        "unsloth/Tiny-GGUF:UD-Q4_K_XL": (3, "hf cache rm model/unsloth/Tiny-GGUF`"),
        "ggml-org/Tiny_x-GGUF:Q8_0": (4, f"Delete {cache}"),
    }
    before = apps.state()
    assert held().keys() == names.keys() and set(any_model()) > names.keys()
    for name, (tokens, removal) in names.items():
        result = answer(name)
        assert result.json()["prompt_tokens"] == tokens and "in place" in result.err
        assert localmla_here("plan", name, "--json").json()["fits"]
        assert removal in rm(name).refusal()
    assert re.search(r"tiny@q4_k_m +LM Studio +0 MB +in ", localmla_here("list").out)
    assert apps.state() == before and not hub.requests and not (home / "models").exists()


def test_the_other_names_that_those_apps_take(apps):
    manifest = {"dependencies": [{"sources": [{"user": "pub", "repo": "Big-GGUF"}]}]}
    put(apps.home / ".lmstudio/hub/models/maker/big/manifest.json", json.dumps(manifest))
    spellings = {
        apps.ollama("mistral/latest", model(1)): ["Mistral", f"{LIBRARY}/mistral:latest"],
        apps.ollama("registry.ollama.ai/jo/tune/latest", model(2)): ["jo/tune:latest"],
        apps.ollama("hf.co/jo/A-GGUF/Q4_K_M", model(3)): [
            "hf.co/jo/A-GGUF:Q4_K_M",
            "jo/a-gguf:q4_k_m",
        ],
        apps.lm_studio("pub/Big-GGUF/Big-Q6_K.gguf", model(4)): [
            *("big", "pub/big@q6_k", "maker/big@Q6_K"),
            *("pub/Big-GGUF:Q6_K", "pub/Big-GGUF/Big-Q6_K.gguf"),
        ],
        apps.hub("un/B-GGUF", "B-UD-Q2_K_XL.gguf", model(5)): ["un/B-GGUF", "un/B-GGUF:Q2_K_XL"],
        write(model(6), apps.home / ".cache/llama.cpp/lone.gguf"): ["lone.gguf"],
    }
    for path, names in spellings.items():
        assert {resolve(name).path for name in names} == {path}
    assert "mistral:latest, which may be another model" in answer("mistral:7b").refusal()
    assert "Did you mean jo/tune:latest?" in answer("jo/tune").refusal()
    assert resolve("hf.co/jo/tune:latest") == Slot("jo/tune", "latest")


def test_folders_that_were_moved_or_are_the_services(apps, tmp_path, monkeypatch):
    apps.ollama("service/latest", model(), apps.system / "usr/share/ollama/.ollama/models")
    apps.ollama("unit/latest", model(), tmp_path / "big disk")
    override = f'[Service]\nEnvironment="OLLAMA_HOST=::" "OLLAMA_MODELS={tmp_path}/big disk"\n'
    put(apps.system / "etc/systemd/system/ollama.service.d/override.conf", override)
    put(apps.home / ".lmstudio-home-pointer", f"{tmp_path}/studio\n")
    moved = json.dumps({"downloadsFolder": str(tmp_path / "moved")})
    put(tmp_path / "studio/settings.json", "\ufeff" + moved)
    write(model(), tmp_path / "moved/pub/New/New-Q8_0.gguf")
    write(model(), apps.home / ".cache/lm-studio/models/pub/Old/Old-Q8_0.gguf")
    apps.hub("a/b", "b-Q4_0.gguf", model(), commit="0" * 40, cache=tmp_path / "llama")
    apps.hub("a/b", "b-Q8_0.gguf", model(), cache=tmp_path / "llama")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    others = {"new@q8_0", "old@q8_0", "a/b:Q4_0", "a/b:Q8_0"}
    assert held().keys() == {"service:latest", "unit:latest", *others}
    assert f"--cache-dir {tmp_path}/llama" in rm("a/b:Q8_0").refusal()
    apps.ollama("chosen/latest", model(), tmp_path / "chosen")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "chosen"))
    assert held().keys() == {"chosen:latest", *others}
    monkeypatch.setenv("LOCALMLA_APPS", "Ollama, hub")
    assert held().keys() == {"chosen:latest"}
    monkeypatch.setenv("LOCALMLA_APPS", "olama")
    assert "Did you mean ollama?" in localmla_here("list").refusal()


def test_a_modelfile_is_honoured_and_what_is_not_is_named(apps, home):
    def tokens(name, *messages, **chosen):
        with localmla.load(name, device="cpu", threads=1, context=256) as loaded:
            events = list(loaded.chat([*messages, {"role": "user", "content": "Hi"}], **chosen))
        return events[-1].prompt_tokens, "".join(event.text for event in events)

    file = apps.ollama("plain/latest", model())
    parameters = {"temperature": 1.5, "seed": 3, "num_predict": 12, "num_ctx": 99, "top_p": 7}
    system, turn = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ahoy"}
    layers = {"system": "Be brief.", "messages": [turn], "template": "{{ .Prompt }}"}
    apps.ollama("pirate/latest", model(), params=parameters, projector="", license="MIT", **layers)
    expected = tokens(file, system, turn, temperature=1.5, seed=3, max_tokens=12)
    assert tokens("pirate") == expected != tokens("pirate", temperature=0)
    assert tokens("pirate", {"role": "system", "content": "Be."})[0] == expected[0] - len(" brief")
    notice = answer("pirate").err
    assert all(word in notice for word in ("Go template", "projector", "num_ctx 99", "top_p 7"))
    assert "Be brief." in localmla_here("show", "pirate").out

    text = tokens("plain", temperature=0, max_tokens=40)[1]
    stop = next(letter for letter in text[1:] if letter.isascii() and letter != text[0])
    apps.ollama("curt/latest", model(), params={"stop": [stop]})
    assert tokens("curt", temperature=0, max_tokens=40)[1] == text.partition(stop)[0]

    put(home / "config.toml", '[models."pirate"]\nsystem = "Be."')
    assert prompt_tokens("pirate") == expected[0] - len(" brief")
    assert prompt_tokens("plain") == tokens(file, max_tokens=1)[0]


def test_what_cannot_run_is_marked_and_what_is_no_chat_model_is_left_out(apps):
    apps.ollama("gemma/latest", model(general__architecture="gemma9"))
    apps.ollama("tuned/latest", model(), adapter="GGUF")
    apps.ollama("half/latest", model(1)).write_bytes(b"GGUF")
    apps.ollama("odd/latest", model(), params="[1")
    apps.lm_studio("pub/Split/Split-Q8_0.gguf", model(), parts=2).unlink()
    put(apps.home / ".lmstudio/models/pub/Page/Page-Q8_0.gguf", "<html>Not found</html>")
    apps.ollama("embed/latest", model(general__architecture="nomic-bert"))
    apps.ollama("rank/latest", model(general__architecture="qwen3", qwen3__pooling_type=4))
    apps.hub("a/b-GGUF", "mmproj-F16.gguf", model())
    apps.hub("a/b-GGUF", "eyes-F16.gguf", model(general__architecture="clip"))
    problems = {
        "gemma:latest": "gemma9",
        "tuned:latest": "LoRA adapter",
        "half:latest": "ollama pull half:latest",
        "odd:latest": "damaged",
        "split@q8_0": "Split-Q8_0-00001-of-00002.gguf is missing",
        "page@q8_0": "no GGUF file",
    }
    found = held()
    assert found.keys() == problems.keys() and not set(any_model()) & problems.keys()
    assert "gemma:latest: localmla does not run the" in localmla_here("list").out
    for name, words in problems.items():
        assert words in found[name]["problem"] and found[name]["runs"] == "no"
        assert words in answer(name).refusal()


def test_debris_does_no_harm(apps):
    apps.ollama("good/latest", model())
    manifests, studio = apps.ollama_folder / "manifests" / LIBRARY, apps.home / ".lmstudio/models"
    escaping = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../../scratch"}
    texts = ["", "[]", '{"layers": 3}', '{"layers": [3]}', "[" * 9999, b"\xff"]
    for number, text in enumerate([*texts, json.dumps({"layers": [escaping]})]):
        put(manifests / f"bad{number}/latest", text)
    os.mkfifo(manifests / "good/pipe")
    put(studio / "pub/x/downloading_x-Q8_0.gguf.part", "GGUF")
    os.mkfifo(studio / "pub/x/pipe.gguf")
    (studio / "pub/x/dangling.gguf").symlink_to("nowhere")
    (studio / "pub/x/loop").symlink_to("loop")
    (studio / "pub/x/up").symlink_to(studio)
    put(apps.home / ".lmstudio/settings.json", '{"downloadsFolder": "a\\u0000b"}')
    put(apps.home / ".lmstudio-home-pointer", "\0")
    put(apps.hub_folder / "models--a--file", "")
    put(apps.snapshot("a/b").parents[1] / "blobs/0.incomplete", "GGUF")
    put(apps.home / ".cache/llama.cpp/a.gguf.downloadInProgress", "GGUF")
    assert held().keys() == {"good:latest"}


def test_a_name_that_is_not_text_stays_text(apps):
    apps.lm_studio("pub/a\x1b[2Jb/x-Q8_0.gguf", model(general__architecture="\x1b[2J[bold]"))
    apps.lm_studio(os.fsdecode(b"pub/caf\xe9/x-Q8_0.gguf"), model())
    shown = localmla_here("list")
    assert shown.status == 0 and "\x1b" not in shown.out and len(held()) == 2


def test_the_shell_and_the_port_are_offered_only_names_that_they_can_take(apps):
    for folder in ("plain", "two words", "$(id)", "a\x1b[2Jb", os.fsdecode(b"caf\xe9")):
        apps.lm_studio(f"pub/{folder}/x-Q8_0.gguf", model())
    assert [name for name in any_model() if "@" in name] == ["plain@q8_0"]
    assert Names(None, []).listed().keys() == {"plain@q8_0", "two words@q8_0", "$(id)@q8_0"}


def test_a_model_with_leading_messages_is_shown_and_serves_as_the_only_one(apps):
    messages = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]
    apps.ollama("pirate/latest", model(), messages=messages)
    assert localmla_here("show", "pirate", "--json").json()["presets"] == {"messages": messages}
    assert Names(None, [("captain", "pirate")]).find("").name == "pirate:latest"


def test_a_folder_that_cannot_be_read_is_passed_over(apps, monkeypatch):
    apps.ollama("locked/latest", model())
    apps.lm_studio("pub/Open/Open-Q8_0.gguf", model())
    scandir = os.scandir

    def refusing(path):  # as root, which CI may be, permissions refuse nothing
        if ".ollama" in str(path):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert held().keys() == {"open@q8_0"}


def test_list_reads_only_the_start_of_each_file_and_so_many_entries(apps, monkeypatch):
    large = model().changed({"tokenizer.ggml.merges": ["a b"] * 100_000})
    file = write(large, apps.root / "large.gguf")
    for number in range(100):
        (link := apps.home / f".lmstudio/models/pub/m{number}/m-Q8_0.gguf").parent.mkdir(
            parents=True
        )
        link.symlink_to(file)
    read, fill = [], OpenFile.fill
    monkeypatch.setattr(OpenFile, "fill", lambda f, at, to: (read.append(len(to)), fill(f, at, to)))
    assert len(held()) == 100 and sum(read) <= 100 * 2**16 < 10 * file.stat().st_size
    monkeypatch.setattr(reading, "MAX_ENTRIES", 150)
    assert 0 < len(held()) < 50


def test_our_names_mean_what_they_did(apps, source, tmp_path, monkeypatch):
    pull(source, "--name", "mine").json()
    theirs = {
        "mine:latest": apps.ollama("mine/latest", model(1)),
        "qwen3-8b:latest": apps.ollama("qwen3-8b/latest", model(2)),
        "qwen3-8b@q8_0": apps.lm_studio("pub/Qwen3-8B-GGUF/q-Q8_0.gguf", model(3)),
        "ollama://qwen3-8b:fp8": apps.ollama("qwen3-8b/fp8", model(4)),
        "ollama://here:1b": apps.ollama("here/1b", model(5)),
        f"{NAME}:latest": apps.ollama(f"registry.ollama.ai/{NAME}/latest", model(6)),
    }
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here:1b").mkdir()
    assert {name: Path(one["path"]) for name, one in held().items()} == theirs
    assert all(path_of(name) == path for name, path in theirs.items())
    assert resolve("mine") == Slot("mine") and resolve("here:1b") == Path("here:1b")
    assert resolve("qwen3-8b:fp8") == Slot("Qwen/Qwen3-8B", "fp8")
    assert resolve("qwen3-8b") == Slot("Qwen/Qwen3-8B") and resolve(NAME) == Slot(NAME)
    assert f"{NAME}:latest, from Ollama, runs with no download" in pull(NAME).err


def test_a_name_with_two_meanings_is_refused_unless_they_are_one_file(apps):
    apps.ollama("twin/latest", model())
    for path in ("a/Twin-GGUF/t-Q4_0.gguf", "b/Twin-GGUF/t-Q4_0.gguf", "b/Twin-GGUF/t-Q8_0.gguf"):
        apps.lm_studio(path, model())
    choices = "lmstudio://a/twin@q4_0, lmstudio://b/twin@q4_0, twin@q8_0, twin:latest"
    assert choices in answer("twin").refusal()
    cached = apps.hub("b/Twin-GGUF", "t-Q8_0.gguf", model())
    assert path_of("b/Twin-GGUF:Q8_0") == cached
    assert "LM Studio" in localmla_here("show", "lmstudio://b/Twin-GGUF:Q8_0").out
    assert "no model of that app" in answer("hub://twin:latest").refusal()


_NAMES = st.sampled_from(["a", "A", "a-GGUF", "qwen3-8b", "local"])
_TAGS = st.sampled_from(["latest", "Q8_0", "UD-Q8_0", "int4", "source"])
_PLACES = st.sampled_from(["library", "ollama", "hf.co", "studio", "hub"])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(_PLACES, _NAMES, _NAMES, _TAGS), max_size=8))
def test_every_listed_name_means_the_model_beside_it(apps, placed):
    shutil.rmtree(apps.home, ignore_errors=True)
    for number, (place, owner, name, tag) in enumerate(placed):
        contents = Contents({"general.architecture": str(number)}, {})
        if place == "studio":
            apps.lm_studio(f"{owner}/{name}/m-{tag}.gguf", contents)
        elif place == "hub":
            apps.hub(f"{owner}/{name}", f"m{number}-{tag}.gguf", contents)
        else:
            lead = {"library": LIBRARY, "ollama": f"registry.ollama.ai/{owner}"}
            apps.ollama(f"{lead.get(place, f'hf.co/{owner}')}/{name}/{tag}", contents)
    found = held_models()
    assert bool(found) == bool(placed)
    for name, one in found.items():
        assert resolve(name).path == resolve(name.upper()).path == one.path


def test_safetensors_in_the_hubs_cache_run_in_place_as_the_source(apps, source, hub):
    snapshot = shutil.copytree(source, apps.snapshot(REPOSITORY))
    apps.link_to_blobs(snapshot)
    put(apps.snapshot("a/bert") / "config.json", '{"architectures": ["BertModel"]}')
    put(apps.snapshot("a/bert") / "model.safetensors", "")
    put(apps.snapshot("a/looked-at") / "config.json", (source / "config.json").read_bytes())
    assert held().keys() == {name := f"{REPOSITORY}:source"} and path_of(name) == snapshot
    assert answer(name, "--seed", 1).json()["text"] == answer(source, "--seed", 1).json()["text"]
    assert not hub.requests and resolve(NAME) == Slot(NAME)
    next(snapshot.glob("*.safetensors")).unlink()
    assert "not whole" in held()[name]["problem"]


def test_verify_holds_a_blob_to_its_name(apps):
    blob = apps.ollama("qwen3/30b", model())
    assert "intact" in localmla_here("verify", "qwen3:30b").out
    blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    assert "is changed" in localmla_here("verify", "qwen3:30b").refusal()
    apps.lm_studio("pub/a/a-Q8_0.gguf", model())
    assert "no checksum" in localmla_here("verify", "a").refusal()


def test_pull_makes_a_copy_of_our_own_and_says_what_it_leaves(apps):
    apps.ollama("qwen3/30b", model(7), system="Be brief.")
    before, result = apps.state(), pull("qwen3:30b")
    assert result.json()["name"] == "local/qwen3-30b:q8_0" and "system prompt" in result.err
    assert prompt_tokens("local/qwen3-30b") == 7 and rm("local/qwen3-30b").json()
    assert apps.state() == before and not listed("installed")


@pytest.mark.parametrize("layer", [{"system": "Be brief."}, {"params": '{"temperature": 1}'}])
def test_a_layer_of_settings_that_was_cut_short_is_not_taken_for_none(apps, layer):
    weights = apps.ollama("pirate/latest", model(), **layer)
    next(blob for blob in weights.parent.iterdir() if blob != weights).write_text("")
    assert "ollama pull pirate:latest" in answer("pirate").refusal()


def test_eval_tells_that_the_original_is_another_apps(apps, tmp_path):
    apps.ollama("original/latest", model(element="bfloat16"))
    file, text = write(model(), tmp_path / "tiny.gguf"), put(tmp_path / "text.txt", "Ahoy! " * 9)
    result = localmla_here("eval", file, "--against", "original", "--text", text, "--device", "cpu")
    assert result.status == 0 and "Using original:latest from Ollama" in result.err
