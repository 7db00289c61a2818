"""A wrong setting stops the commands that would use it, and no others."""

import pytest

from localmla.cli.settings import ENGINE_KEYS, KEYS, SAMPLING_KEYS, SERVER_KEYS, variable_of
from localmla.platform import gpu
from localmla.store.home import Slot
from localmla.store.names import resolve
from tests.cli.test_settings import GRANITE
from tests.support.cli import localmla_here

WRONG = "[1]"  # for every key
MEMORY = ("device", "vram", "ram", "kv_cache")
# With right settings, each of these goes on until it meets a mistake of another kind.
COMMANDS = {
    "run": (["run", "."], "no prompt", {*KEYS} - {*SERVER_KEYS}),
    "chat": (["chat", "."], "needs a terminal", {*ENGINE_KEYS, *SAMPLING_KEYS}),
    "chat --url": (["chat", "--url", "127.0.0.1"], "needs a terminal", set()),
    "serve": (
        ["serve", ".", "--tensor-parallel", 2],
        "one GPU",
        {*KEYS} - {"system", "max_tokens"},
    ),
    "serve --engine": (
        ["serve", "--engine", "vllm"],
        "needs a model",
        {"context", "host", "port", "api_key"},
    ),
    "plan": (
        ["plan", ".", "--scheme", "int5"],
        "int5",
        {*MEMORY, "threads", "context", "speculate"},
    ),
    "bench": (["bench", ".", "--scheme", "int5"], "int5", {*MEMORY, "threads"}),
    "eval": (["eval", ".", "--against", ".", "--text", "absent"], "absent", {"device", "threads"}),
    "show": (["show", "granite-moe-1b"], "not installed", set()),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_stopped_by_the_keys_that_it_uses(name, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments, later_mistake, used = COMMANDS[name]
    for key in KEYS:
        save(f"{key} = {WRONG}")
        refusal = localmla_here(*arguments).refusal()
        assert ("config.toml" if key in used else later_mistake) in refusal, key


@pytest.mark.parametrize(
    "text",
    [
        'context = "many"',
        "contxt = 1",
        "context = 1\nContext = 2",
        "context = 16k",
        "[model.x]\ncontext = 1",
        "[models]\ncontext = 1",
        "context = 1".encode("utf-16"),
    ],
)
def test_a_flag_or_a_variable_overrides_a_mistake(text, save, shape, monkeypatch):
    def planned(*flags):
        return localmla_here("plan", shape, "--ram", "8g", "--json", *flags)

    save(text)
    assert "config.toml" in planned().refusal()
    assert planned("--context", 100).json()["context"] == 100
    monkeypatch.setenv("LOCALMLA_CONTEXT", "200")
    assert planned().json()["context"] == 200
    monkeypatch.setenv("LOCALMLA_CONTEXT", "many")
    assert planned("--context", 100).json()["context"] == 100


def test_other_models_tables_and_other_programs_variables_stop_nothing(save, shape, monkeypatch):
    monkeypatch.setenv(variable_of("port"), "tcp://10.0.0.11:5652")  # as Kubernetes sets it
    save(f"""
        ram = "8g"
        context = "many"
        theme = "dark"
        [models.kimi-k2]
        device = "tpu"
        [models."{shape}"]
        context = 100
    """)
    result = localmla_here("plan", shape, "--json")
    assert result.json()["context"] == 100 and "'theme' is not known" in result.err
    assert "needs a terminal" in localmla_here("chat", shape).refusal()


@pytest.mark.parametrize("text", ['apikey = "a"', '[models.unknown]\napi_key = "a"', "api_key = a"])
def test_a_server_never_starts_without_a_key_that_was_meant(text, save):
    save(text)
    assert "config.toml" in localmla_here("serve", "--tensor-parallel", 2).refusal()


@pytest.mark.parametrize(("vram", "flags"), [("80%", ()), ("lots", ("--device", "cpu"))])
def test_vram_stops_nothing_that_runs_on_the_cpu(vram, flags, save, shape, monkeypatch):
    monkeypatch.setattr(gpu, "video_memory", lambda: None)
    save(f'ram = "8g"\nvram = "{vram}"')
    assert localmla_here("plan", shape, "--json", *flags).json()["context"] > 0


@pytest.mark.parametrize("text", ["[kimi-k2]\nrepository = 1", "[kimi-k2]\nrepository = a/b"])
def test_a_wrong_listing_stops_only_its_own_name(text, save, shape):
    save(text, "models.toml")
    assert resolve("granite-moe-1b") == resolve(GRANITE) == Slot(GRANITE)
    assert localmla_here("plan", shape, "--ram", "8g").status == 0
    listed = localmla_here("list", "--json")
    names = [each["name"] for each in listed.json()["available"]]
    assert "granite-moe-1b" in names and "kimi-k2" not in names and "models.toml" in listed.err
    assert "models.toml" in localmla_here("rm", "Kimi-K2:int4").refusal()
