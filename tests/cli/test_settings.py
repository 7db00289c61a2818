"""config.toml, models.toml and variables, and the command line's own conveniences."""

import random
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from localmla.cli import chat
from localmla.cli.settings import ENGINE_KEYS, KEYS, SAMPLING_KEYS, Settings
from localmla.errors import InputError
from localmla.reporting import Reporter
from localmla.store import catalogue
from localmla.store.home import Slot
from localmla.tui.backends import local
from scripts import commands_page
from tests.support.cli import environment, localmla_here
from tests.support.hub import REPOSITORY, Hub
from tests.support.serving import serving

FIXTURE = Path(__file__).parents[1] / "fixtures/settings-1"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NO_FLAGS = dict.fromkeys((*ENGINE_KEYS, *SAMPLING_KEYS))


def pretend_installed(repository, scheme):
    (folder := Slot(repository, scheme).folder).mkdir(parents=True)
    (folder / "localmla.json").touch()
    return folder


def values(model=None):
    return Settings.read(Reporter()).values(model, **dict.fromkeys(KEYS))


def test_flags_beat_variables_which_beat_a_models_lines_which_beat_the_top(
    save, shape, monkeypatch
):
    def context(*flags):
        return localmla_here("plan", shape, "--json", *flags).json()["context"]

    save('ram = "8g"\ncontext = 100')
    assert context() == 100
    save('ram = "8g"\ncontext = "1k"')
    assert context() == 1024
    save(f'ram = "8g"\ncontext = 100\n[models."{shape}"]\ncontext = 200')
    assert context() == 200
    monkeypatch.setenv("LOCALMLA_CONTEXT", "")
    assert context() == 200
    monkeypatch.setenv("LOCALMLA_CONTEXT", "300")
    assert context() == 300 and context("--context", 400) == 400
    assert context("--context", "2K") == 2048
    assert "32k" in localmla_here("plan", shape, "--context", "2kb").refusal()
    monkeypatch.setenv("LOCALMLA_CONTEXT", "many")
    assert "LOCALMLA_CONTEXT" in localmla_here("plan", shape).refusal()


def test_a_flag_that_says_the_default_still_wins(save, shape):
    def token_bytes(*flags):
        return localmla_here("plan", shape, "--json", *flags).json()["kv_bytes_per_token"]

    save('ram = "8g"\nkv_cache = "fp8"')
    assert token_bytes("--kv-cache", "auto") > 1.5 * token_bytes()


def test_the_first_format_and_each_way_to_name_a_model(home):
    shutil.copytree(FIXTURE, home)
    assert values()["context"] == values("deepseek-v2-lite")["context"] == 300
    assert values("GLM-4.7-Flash")["top_p"] == 0.9
    assert values("granite-moe-1b")["context"] == values(GRANITE)["context"] == 4096
    w8a8 = pretend_installed(GRANITE, "w8a8")
    for model in ("granite-moe-1b:w8a8", "granite-moe-1b", w8a8):
        assert (values(model)["context"], values(model)["system"]) == (2048, "Be brief.")
    int4 = pretend_installed(GRANITE, "int4")
    assert values("granite-moe-1b")["context"] == values(int4)["context"] == 4096


def test_however_it_was_saved(save):
    save('\ufeffKV-Cache = "FP8"\r\nthreads = " 2"\r\n[Models.Granite-MoE-1B]\r\nTOP-P = "0.5"\r\n')
    options = Settings.read(Reporter()).options("granite-moe-1b", **NO_FLAGS)
    assert (options.kv_cache, options.threads, options.sampling) == ("fp8", 2, {"top_p": 0.5})


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("config.toml", "contxt = 1", "Did you mean context?"),
        ("config.toml", "[model.kimi-k2]\ncontext = 1", "Did you mean models?"),
        ("config.toml", "[models.kimi-k2]\ntemprature = 1", "Did you mean temperature?"),
        ("config.toml", 'device = "cdua"', "Did you mean cuda?"),
        ("config.toml", "[models.kimi-k2]\nport = 1", "Move it to the top"),
        ("config.toml", "[models]\ncontext = 1", "[header]"),
        ("config.toml", "threads = true", "a whole number"),
        ("config.toml", "context = 1.5", "a whole number"),
        ("config.toml", "vram = 8", "8GiB"),
        ("config.toml", "top_p = nan", "from 0 to 1"),
        ("config.toml", "max_tokens = 0", "1 or more"),
        ("config.toml", "port = 65536", "0 to 65535"),
        ("config.toml", 'idle_unload = "soon"', "like 90s"),
        ("config.toml", "device = cpu", "line 1"),
        ("config.toml", "threads = 1".encode("utf-16"), "Save it as UTF-8"),
        ("config.toml", "[models" + ".a" * 900 + "]\ncontext = 1", "[header]"),
        ("models.toml", '[a]\nrepositry = "a/b"', "Did you mean repository?"),
        ("models.toml", "[a]", "repository is missing"),
        ("models.toml", '[a]\nrepository = "../../b"', "org/name"),
        ("models.toml", '["../a"]\nrepository = "a/b"', "cannot be a model's name"),
        ("models.toml", '[a]\nrepository = "a/b"\ndownload_gb = inf', "number of GB"),
        ("models.toml", '[a]\nrepository = "a/b"\n[A]\nrepository = "a/c"', "twice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_its_file_and_the_fix(save, home, name, text, advice):
    save(text, name)
    if name == "models.toml":
        message = localmla_here("list").err
    else:
        with pytest.raises(InputError) as refusal:
            values("kimi-k2")
        message = str(refusal.value)
    assert str(home / name) in message and advice in message


def test_any_value_is_taken_or_refused_in_words(save):
    draw = random.Random(0)
    numbers, texts = ["0", "-1", "7", "1e400", "0.5"], ['""', '"7"', '"cpu"', '"9g"']
    written = [*numbers, *texts, "true", "[]", "[1]", "{}", "{a=1}", "{a={}}", "2020-01-01"]
    headers = ["", "[models]", "[models.kimi-k2]", "[[models]]", '[models."a/b:c"]', '[models.""]']
    taken = 0
    for _ in range(250):
        key = draw.choice([*KEYS, "models"])
        save(f"{draw.choice(headers)}\n{key} = {draw.choice(written)}")
        try:
            taken += values("kimi-k2") is not None
        except InputError as error:
            assert "config.toml" in str(error)
    assert taken > 10


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("granite-mo-1b", "granite-moe-1b"),
        (GRANITE[:-1], GRANITE),
        ("granite-moe-1b:w8a9", "w8a8"),
    ],
)
def test_an_override_for_no_model_gets_a_notice_and_stops_nothing(save, shape, name, meant):
    save(f'ram = "8g"\n[models."{name}"]\ncontext = 5')
    result = localmla_here("plan", shape, "--json")
    assert result.json()["context"] > 5 and f"Did you mean {meant}?" in result.err


def test_a_mistyped_repository_gets_the_nearest_one():
    pretend_installed("local/my-model", "int4")
    for command in ("show", "rm"):
        assert "mean local/my-model?" in localmla_here(command, "local/my-modl").refusal()
    assert "mean" not in localmla_here("show", "Qwen/Qwen3-235B-A22B").refusal()


def test_a_name_of_ones_own_is_listed_pulled_and_run_by_its_settings(
    home, save, tiny_original, tmp_path, monkeypatch
):
    def offered():
        return {one["name"]: one for one in localmla_here("list", "--json").json()["available"]}

    def reply(*flags):
        answer = localmla_here("run", "tiny-1.5", "Hi", "--seed", 1, "--json", *flags).json()
        return answer["text"], answer["prompt_tokens"], answer["completion_tokens"]

    shutil.copytree(FIXTURE, home)
    assert offered()["coder"]["size_bytes"] == 18e9 and not offered()["tiny-1.5"]["runs"]
    assert "granite-moe-1b" in offered()
    assert "Did you mean tiny-1.5?" in localmla_here("run", "tiny-15", "Hi").refusal()
    with Hub(tiny_original, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        assert f"mean {REPOSITORY}?" in localmla_here("pull", REPOSITORY[:-1]).refusal()
        assert localmla_here("pull", "Tiny-1.5", "--json").json()["name"] == "tiny-1.5"
    save('device = "cpu"\nthreads = 1')
    by_flags = reply("--system", "Be brief.", "--max-tokens", 9, "--temperature", 2)
    save("""
        device = "cpu"
        threads = 1
        max_tokens = 9
        [models.tiny-1.5]
        system = "Be brief."
        temperature = 2
    """)
    assert reply() == by_flags != reply("--temperature", 0)


def test_ones_own_listing_replaces_ours(save):
    save('[kimi-k2]\nrepository = "makers/other"\ndownload_gb = "1.5"', "models.toml")
    listing = catalogue.catalogue()["kimi-k2"]
    assert (listing.repository, listing.download_gb) == ("makers/other", 1.5)


def test_serve_takes_its_key_and_each_models_settings(save, tiny_original):
    save(f"""
        device = "cpu"
        threads = 1
        context = 999
        api_key = "sesame"
        [models."{tiny_original}"]
        context = 128
        temperature = 50
    """)
    with serving(tiny_original, variables=environment()) as server:

        def reply(key, **knobs):
            body = {"prompt": "a", "max_tokens": 12, "seed": 1, **knobs}
            with server.sent("/v1/completions", body, {"Authorization": f"Bearer {key}"}) as sent:
                response = sent.getresponse()
                return response.status, response.read().partition(b'"choices"')[2].split(
                    b'"usage"'
                )[0]

        assert reply("other")[0] == 401
        assert reply("sesame") == reply("sesame", temperature=50) != reply("sesame", temperature=0)
        assert "holds 128 tokens" in server.log.read_text()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_chat_loads_each_model_by_its_own_settings(home, monkeypatch):
    async def start(folder, options, reporter):
        raise InputError(f"{options.context} tokens, {options.threads} threads")

    shutil.copytree(FIXTURE, home)
    monkeypatch.setattr(local.Worker, "start", start)
    backend = chat._local_backend(None, Settings.read(Reporter()), {"threads": 3, "context": None})
    for scheme, context in (("int4", 4096), ("w8a8", 2048)):
        pretend_installed(GRANITE, scheme)
        with pytest.raises(InputError, match=f"{context} tokens, 3 threads"):
            await backend.load(f"granite-moe-1b:{scheme}", Reporter())


def test_only_flags_clash_with_chats_url(home, monkeypatch):
    shutil.copytree(FIXTURE, home)
    monkeypatch.setenv("LOCALMLA_VRAM", "8g")
    assert "needs a terminal" in localmla_here("chat", "--url", "127.0.0.1").refusal()


def test_the_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert localmla_here("--version") == (0, f"localmla {project['version']}\n", "")


def test_a_listing_needs_no_description(save):
    save('[mine]\nrepository = "a/b"\nready_quantized = "a/c"\nready_gb = 2', "models.toml")
    assert "  a/c is 2.0 GB" in localmla_here("list").out


def test_a_home_whose_tilde_names_no_user_is_a_plain_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCALMLA_HOME", "~no-such-user")
    assert localmla_here("list", "--json").json()["installed"] == []


def test_the_commands_page_is_fresh():
    assert commands_page.PAGE.read_text("utf-8") == commands_page.page(), (
        "Run `python scripts/commands_page.py`."
    )


def offers(line, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("_LOCALMLA_COMPLETE", "complete_bash")
        patch.setenv("COMP_WORDS", f"localmla {line}")
        patch.setenv("COMP_CWORD", str(line.count(" ") + 1))
        result = localmla_here()
    assert not result.err
    return result.out.split()


def test_completion_offers_commands_flags_and_models(save, monkeypatch):
    pretend_installed(GRANITE, "w8a8")
    assert offers("doc", monkeypatch) == ["doctor"]
    assert offers("run gr", monkeypatch) == ["granite-moe-1b:w8a8", "granite-moe-1b"]
    assert offers("rm ", monkeypatch) == ["granite-moe-1b:w8a8"]
    assert offers("serve --kv", monkeypatch) == ["--kv-cache"]
    assert offers("chat --device c", monkeypatch) == ["cpu", "cuda"]
    assert offers("cache o", monkeypatch) == ["off", "on"]
    assert offers("serve --engine v", monkeypatch) == ["vllm"]
    assert offers("bench --placement f", monkeypatch) == ["fixed"]
    assert "kimi-k2" in offers("eval x --against kimi", monkeypatch)
    save("[", "models.toml")
    assert offers("run gr", monkeypatch) == ["granite-moe-1b:w8a8", "granite-moe-1b"]


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_zsh_completes_at_the_first_tab(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("zsh", "zsh"))
    assert localmla_here("--install-completion").status == 0
    stubs = "CURRENT=1; compdef() {}; env() { print print asked }"
    first_tab = f"{stubs}; fpath+=~/.zfunc; autoload _localmla; _localmla"
    assert subprocess.check_output(["zsh", "-fc", first_tab], text=True) == "asked\n"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "localmla", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "textual", "fastapi", "jinja2"}
