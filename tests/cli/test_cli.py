"""The commands, run as a user runs them."""

import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from localmla.store.catalogue import catalogue
from localmla.store.revisions import Revisions
from localmla.tui.terminal import Terminal, printable, write
from tests.support.cli import command, environment, localmla, localmla_here
from tests.support.hub import COMMIT, REPOSITORY, Hub
from tests.support.nvidia import fit_two_cards
from tests.support.published import SHAPES
from tests.support.tiny import change_json, write_json

SHORT = ("--max-tokens", 8, "--device", "cpu", "--json")


@pytest.fixture
def hub(tiny_chat, tmp_path):
    with Hub(tiny_chat, tmp_path / "hf") as server:
        yield server


def names(state):
    return [model["name"] for model in localmla_here("list", "--json").json()[state]]


def weights_downloads(hub):
    return [start for name, start in hub.downloads if name == "model.safetensors"]


def test_run_pulls_once_and_list_and_rm_follow(hub, home):
    first = localmla("run", REPOSITORY, "Hello", *SHORT, **hub.variables)
    assert "to download" in first.err and "installed" in first.err
    answer = first.json()
    assert answer["completion_tokens"] == 8 and answer["finish_reason"] == "length"
    assert answer["prompt_tokens"] == 25 and answer["prefill_tps"] > 0 < answer["decode_tps"]
    [folder] = home.glob("models/*/*")
    manifest = json.loads((folder / "localmla.json").read_text())
    assert (manifest["source"], manifest["revision"]) == (REPOSITORY, COMMIT)

    hub.down = True
    variables = {**hub.variables, "PYTHONPROFILEIMPORTTIME": "1"}
    streamed = localmla("run", REPOSITORY.upper(), "Hello", *SHORT[:-1], **variables)
    imported = {line.rpartition(" ")[2] for line in streamed.err.splitlines()}
    assert imported & {"torch", "gguf", "huggingface_hub", "jsonschema", "textual"} == {"torch"}
    assert streamed.out == printable(answer["text"]) + "\n"
    assert names("installed") == [REPOSITORY.lower()] and names("available") == list(catalogue())
    assert localmla("rm", REPOSITORY, "--json").json()["freed_bytes"] > 10**5
    assert (
        not list(home.glob("models/*")) and "not installed" in localmla("rm", REPOSITORY).refusal()
    )


def test_quantize_into_a_folder_and_never_over_one(tiny_chat, tmp_path):
    out = tmp_path / "new folder" / "int4"
    assert localmla("quantize", tiny_chat, "--out", out, "--json").json()["path"] == str(out)
    assert (out / "localmla.json").exists()
    before = sorted(tiny_chat.iterdir())
    assert "not an empty folder" in localmla_here("quantize", out, "--out", tiny_chat).refusal()
    assert sorted(tiny_chat.iterdir()) == before
    assert "is a folder" in localmla_here("rm", out).refusal()


def test_pull_installs_a_folder_under_a_local_name(tiny_chat):
    assert localmla_here("pull", tiny_chat).out.startswith("local/tiny is ready")
    assert "local/tiny" in localmla_here("list").out


def test_an_unsupported_model_is_refused_before_its_weights(hub, home):
    change_json(hub.folder / "config.json", model_type="gpt2")
    assert "gpt2" in localmla("pull", REPOSITORY, **hub.variables).refusal()
    assert not weights_downloads(hub) and not list(home.glob("models/*"))


def test_the_disk_is_checked_before_a_download(hub):
    hub.claimed_bytes = 10**15
    assert (
        "Free some space"
        in localmla("pull", REPOSITORY, "--keep-source", **hub.variables).refusal()
    )
    assert not weights_downloads(hub)


def test_the_hubs_token_and_offline_settings(hub):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in localmla("pull", REPOSITORY, **hub.variables).refusal()
    assert (
        "HF_HUB_OFFLINE"
        in localmla("pull", REPOSITORY, HF_HUB_OFFLINE="1", **hub.variables).refusal()
    )
    address = "https://huggingface.co/makers/other/tree/main"
    assert "makers/other is no folder" in localmla("pull", address, **hub.variables).refusal()
    assert "HF_ENDPOINT" in localmla("pull", "deepseek-v2-lite", **hub.variables).refusal()
    assert localmla("pull", REPOSITORY, "--json", HF_TOKEN="hf_secret", **hub.variables).json()


@pytest.mark.parametrize("stream", ["stdin", "stderr"])
def test_a_terminal_is_asked_before_a_large_download(hub, tmp_path, stream):
    hub.claimed_bytes = 6 * 10**9
    if shutil.disk_usage(tmp_path).free < 2 * hub.claimed_bytes:
        pytest.skip("the check of free space would come first")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, stream: terminal}
    done = subprocess.run(command("pull", REPOSITORY), env=environment(**hub.variables), **streams)
    said = done.stderr or os.read(keyboard, 4096)
    assert done.returncode == 1 and b"6.0 GB to download" in said and b"[y/N]" in said
    assert not weights_downloads(hub)


def test_run_says_that_it_waits_for_a_pipe_and_that_it_was_empty():
    screen, terminal = pty.openpty()
    arguments = command("run", "no-such-model", "Hi")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=terminal) as process:
        assert b"Waiting for piped input" in os.read(screen, 4096)
    assert process.returncode == 1 and b"input is empty" in os.read(screen, 4096)


def test_help_and_version_need_no_dashes():
    assert "--max-tokens" in localmla_here("help", "run").out
    assert localmla_here("version").out == localmla_here("--version").out != ""


def test_rm_says_what_stays(tiny_chat):
    for scheme in ("int4", "w8a8"):
        assert "Next: localmla chat" in localmla_here("pull", tiny_chat, "--scheme", scheme).err
    localmla_here("run", "local/tiny", "word " * 300, "--max-tokens", 1, "--json").json()
    said = localmla_here("rm", "local/tiny").err
    assert "Still installed: local/tiny:w8a8" in said and "localmla cache clear" in said


def test_piped_input_joins_the_prompt_however_it_was_saved(tiny_original):
    settings = ("--system", "Be brief.", "--temperature", 1, "--top-k", 50, "--seed", 7, *SHORT)
    typed = localmla_here("run", tiny_original, "Sum up:\n\none\ntwo", *settings).json()
    saved = "\ufeffone\r\ntwo\r\n\r\n".encode()
    piped = localmla("run", tiny_original, "Sum up:", *settings, piped=saved).json()
    assert (piped["text"], piped["prompt_tokens"]) == (typed["text"], typed["prompt_tokens"])


@pytest.mark.parametrize(
    ("arguments", "piped", "named"),
    [
        (["granite-mo-1b", "Hi"], b"", "Did you mean granite-moe-1b?"),
        (["../no/such/folder", "Hi"], b"", "no catalogue name"),
        (["granite-moe-1b"], b" \n", "no prompt"),
        (["qwen3:30b", "Hi"], b"", "Did you mean qwen3-30b-a3b?"),
        (["granite-moe-1b", "Hi", "--device", "gpu"], b"", "Did you mean cuda?"),
        (["granite-moe-1b"], "Hi".encode("utf-16"), "not UTF-8"),
        (["granite-moe-1b", "Hi", "--top-p", "2"], b"", "top_p is 2.0"),
        (["granite-moe-1b", "Hi", "--max-tokens", "0"], b"", "max_tokens is 0"),
        (["granite-moe-1b", "Hi", "--vram", "8"], b"", "8GiB"),
        (["granite-moe-1b", "Hi", "--device", "tpu"], b"", "auto, cpu, cuda"),
        (["granite-moe-1b", "Hi", "--threads", "0"], b"", "threads is 0"),
    ],
)
def test_mistakes_are_refused_before_any_download(arguments, piped, named, home):
    assert named in localmla("run", *arguments, piped=piped).refusal()
    assert not home.exists()


def test_a_prompt_longer_than_the_context(tiny_original):
    refusal = localmla_here("run", tiny_original, "Hello", "--context", 10, *SHORT).refusal()
    assert "25 tokens" in refusal and "holds 10" in refusal


def test_a_home_that_cannot_be_written(tiny_original, tmp_path):
    (tmp_path / "file").touch()
    assert "file" in localmla("pull", tiny_original, home=tmp_path / "file").refusal()


def test_ctrl_c_ends_a_reply_quietly(tiny_chat):
    change_json(tiny_chat / "tokenizer_config.json", add_bos_token=False)
    arguments = "run", tiny_chat, "Hello", "--device", "cpu", "--temperature", 0.5, "--seed", 1
    with subprocess.Popen(
        command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()
    ) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]


def test_bench_from_a_config_alone(tiny_chat, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(tiny_chat / "config.json", tmp_path / "bare")
    work = "--prompt-tokens", 40, "--tokens", 8, "--depth", 300, "--batch", 3, "--device", "cpu"
    result = localmla("bench", tmp_path / "bare", "--random-weights", *work, "--json").json()
    assert result["prefill_tps"] > 0 < result["decode_tps"] and result["routing_evenness"] > 0.9
    used = result["decode_tps"] * result["bytes_per_token"] / result["bandwidth_bytes_per_s"]
    assert result["bandwidth_share"] == pytest.approx(used)
    assert "no weights" in localmla_here("bench", tmp_path / "bare").refusal()


def test_what_a_model_writes_is_shown_as_text(capsys):
    text = "[/etc/hosts] [bold :smile: \x1b[2J\x9b\x07\n"
    write(text)
    Terminal().aside(text)
    assert set(capsys.readouterr()) == {"[/etc/hosts] [bold :smile: \\x1b[2J\\x9b\\x07\n"}


def test_plan_for_a_card_that_is_not_here(tmp_path):
    write_json(tmp_path / "config.json", SHAPES["v2-lite"])
    plan = localmla("plan", tmp_path, "--vram", "8g", "--ram", "32 GB", "--json").json()
    assert plan["fits"] and 0 < plan["experts_in_vram"] < 1 and plan["kv_bytes_per_token"] == 31104
    assert plan["vram_bytes"] <= 8 * 2**30 and plan["weight_bytes"] == pytest.approx(
        9.66e9, rel=0.01
    )
    assert "tokens/s" in localmla("plan", tmp_path, "--vram", "8g", "--ram", "32 GB").out
    assert "--vram" in localmla("plan", tmp_path, "--vram", "1g").refusal()
    refused = localmla("plan", tmp_path, "--ram", "1g", "--json")
    assert refused.status == 1 and not json.loads(refused.out)["fits"]


def test_plan_takes_the_card_that_cuda_will_use(tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", SHAPES["v2-lite"])
    fit_two_cards(monkeypatch)
    vram_gib = []
    for visible in ("0,1", "1,0", ""):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        plan = localmla_here("plan", tmp_path, "--ram", "32g", "--json").json()
        vram_gib.append(plan["vram_bytes"] / 2**30)
    assert vram_gib[0] > 10 > 4 > vram_gib[1] > vram_gib[2] == 0


def test_plan_counts_the_cache_that_float32_weights_get(tiny_chat, tmp_path):
    weights = tiny_chat / "model.safetensors"
    save_file({name: own.float() for name, own in load_file(weights).items()}, weights)
    localmla_here("quantize", tiny_chat, "--scheme", "none", "--out", tmp_path / "floats")
    floats, int4 = (
        localmla_here("plan", folder, "--json").json()["kv_bytes_per_token"]
        for folder in (tmp_path / "floats", tiny_chat)
    )
    assert floats == 2 * int4


def test_bench_replays_a_trace(tiny_original, tmp_path):
    trace = tmp_path / "trace.json"
    trace.write_text(json.dumps([[[0, 1, 2], [3, 4, 5]]] * 5), "utf-8-sig")
    work = "--prompt-tokens", 9, "--tokens", 4, "--device", "cpu", "--routing", trace, "--json"
    assert localmla_here("bench", tiny_original, *work).json()["routing_evenness"] is None
    trace.write_text(json.dumps([[[0, 1, 6], [3, 4, 5]]]))
    assert "from 0 to 5" in localmla_here("bench", tiny_original, *work).refusal()


def test_rm_takes_leftovers_before_the_model(tiny_chat):
    folder = Path(localmla_here("pull", tiny_chat, "--json").json()["path"])
    download = Revisions(folder.parent / "download").claim(COMMIT, ["shard"])
    (download / "shard").write_bytes(b"x")
    assert "unfinished" in localmla("rm", "local/tiny").out and names("installed") == ["local/tiny"]
