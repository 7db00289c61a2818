"""Pulls from a hub on loopback: streaming, faults, resuming, names and sharing."""

import json
import resource
import shutil
import subprocess
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.manifest import read_manifest, record_quality
from localmla.checkpoint.reader import Checkpoint
from localmla.cli.common import approver
from localmla.errors import InputError
from localmla.quant.extras import licence_terms
from localmla.store import retrying
from localmla.store.home import Slot
from localmla.store.install import original_folder
from localmla.store.making import Cost
from localmla.store.pieces import pieces_in
from localmla.tui.terminal import Terminal
from tests.support.cli import command, environment, localmla_here
from tests.support.compare import error
from tests.support.hub import COMMIT, REPOSITORY, Files, Hub
from tests.support.sources import FIXTURES, GGUF_MODELS, SHARDS, scatter, shard, write_folder
from tests.support.tiny import change_json, write_json, write_tokenizer

NAME = REPOSITORY.lower()
OUTPUT = "model.layers.2.self_attn.o_proj"


@pytest.fixture
def hub(tiny_chat, tmp_path, monkeypatch):
    (tiny_chat / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Tiny\n")
    (tiny_chat / "LICENSE").write_text("Be kind.\n")
    monkeypatch.setattr(retrying, "PAUSES_S", (0, 0, 0))
    with Hub(tiny_chat, tmp_path / "hf") as server:
        server.serve_this_process(monkeypatch)
        yield server


@pytest.fixture
def sharded(hub):
    scatter(hub.folder)
    return hub


def pull(*arguments):
    return localmla_here("pull", *arguments, "--json")


def names(state):
    return [model["name"] for model in localmla_here("list", "--json").json()[state]]


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def undisturbed(tmp_path, *arguments):
    localmla_here("quantize", REPOSITORY, "--out", tmp_path / "calm", *arguments, "--json").json()
    return content(tmp_path / "calm")


def fetched(hub):
    return [(name, start) for name, start in hub.downloads if name.endswith(".safetensors")]


def test_scattered_scales_stream(hub, home, tmp_path):
    tensors = load_file(hub.folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(-(-len(tensors[name]) // 128), 1) / 64
    block_fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    change_json(hub.folder / "config.json", quantization_config=block_fp8)
    scatter(hub.folder, tensors)
    assert "quantized again" in pull(REPOSITORY).err
    assert len(fetched(hub)) == SHARDS
    assert [path.name for path in home.glob("models/*/*")] == ["int4"]
    localmla_here("quantize", hub.folder, "--out", tmp_path / "local", "--json").json()
    weights = "model-00001-of-00001.safetensors"
    assert content(Slot(NAME).folder)[weights] == content(tmp_path / "local")[weights]


def test_a_killed_pull_goes_on_to_the_same_bytes(sharded, home, tmp_path):
    expected, killed = undisturbed(tmp_path), threading.Event()

    def others_have_arrived():
        sizes = {p.file: p.nbytes for p in pieces_in(Slot(NAME).download.folder / COMMIT)}
        rest = {shard(n): (sharded.folder / shard(n)).stat().st_size for n in (7, 8)}
        return sizes.items() >= {shard(6): 2**14, **rest}.items()

    def kill_in_mid_shard(name, position):
        if name == shard(6) and position:
            while not others_have_arrived() and process.poll() is None:
                killed.wait(0.01)
            process.kill()
            killed.set()

    sharded.watch = kill_in_mid_shard
    with subprocess.Popen(command("pull", REPOSITORY), env=environment()) as process:
        assert process.wait() == -9 and killed.wait()
    assert names("unfinished") == [NAME] and not names("installed")
    sharded.watch, sharded.downloads, sharded.latest = lambda *_: None, [], "b" * 40
    pull(REPOSITORY).json()
    assert fetched(sharded) == [(shard(6), 2**14)]
    assert sharded.revisions == {COMMIT} and not names("unfinished")
    assert content(Slot(NAME).folder) == expected


def test_a_full_disk_is_named_and_harms_no_other_scheme(sharded, tmp_path):
    expected = undisturbed(tmp_path, "--scheme", "w8a8")
    pull(REPOSITORY).json()
    done = subprocess.run(
        command("pull", REPOSITORY, "--scheme", "w8a8"),
        env=environment(PYTHONDONTWRITEBYTECODE="1"),
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)),
    )
    assert done.returncode == 1 and b"Free some space" in done.stderr
    assert names("installed") == names("unfinished") == [NAME]
    assert localmla_here("verify", REPOSITORY, "--json").json()["ok"]
    assert pull(f"{REPOSITORY}:W8A8").json()["name"] == f"{REPOSITORY}:w8a8"
    assert content(Slot(NAME, "w8a8").folder) == expected


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_it_retries_by_itself(sharded, tmp_path, ignores_ranges):
    expected, dropped = undisturbed(tmp_path), set()
    sharded.statuses, sharded.corrupts, sharded.ignores_ranges = [503, 500], 1, ignores_ranges
    sharded.watch = lambda *place: place[1] and place not in dropped and not dropped.add(place)
    pull(REPOSITORY).json()
    assert content(Slot(NAME).folder) == expected and len(dropped) >= SHARDS


def test_a_dead_connection_keeps_what_has_arrived(hub):
    hub.watch = lambda _, position: position >= 2**16
    assert "goes on where it stopped" in pull(REPOSITORY).refusal()
    hub.watch = lambda *_: None
    pull(REPOSITORY).json()
    assert fetched(hub)[-1] == ("model.safetensors", 2**16)


def test_a_damaged_download_is_not_installed(hub):
    hub.corrupts = 2
    assert "arrived damaged" in pull(REPOSITORY).refusal()
    assert not names("installed") and names("unfinished") == [NAME]
    assert "unfinished" in localmla_here("rm", REPOSITORY).out and not names("unfinished")


def test_a_second_pull_waits_for_the_first(sharded):
    arguments = command("pull", REPOSITORY, "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment()}
    with Slot(NAME).locked(None):
        second = subprocess.Popen(arguments, **pipes)
        assert b"Waiting for another" in second.stderr.readline()
        first = pull(REPOSITORY).json()
    assert json.loads(second.communicate()[0]) == first and len(fetched(sharded)) == SHARDS


def test_faulty_shards_are_named(sharded, home):
    path = sharded.folder / shard(5)
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    assert f"{shard(5)} of {REPOSITORY} is damaged (it is truncated" in pull(REPOSITORY).refusal()
    assert "truncated" in pull(sharded.folder).refusal()
    path.unlink()
    assert f"has no {shard(5)}" in pull(REPOSITORY).refusal()
    assert not fetched(sharded) and not list(home.glob("models/*"))
    path.write_bytes(whole[:-2] + b"\xff\x7f")
    refusal = pull(REPOSITORY).refusal()
    assert "NaN" in refusal and f"localmla rm {REPOSITORY}" in refusal and not names("installed")


def test_the_users_cache_is_used_and_left_alone(sharded, tmp_path):
    cache = tmp_path / "hf/hub/models--makers--Tiny-Chat/snapshots" / COMMIT
    cache.mkdir(parents=True)
    for number in (1, 4):
        shutil.copy(sharded.folder / shard(number), cache)
    before = content(cache)
    pull(REPOSITORY).json()
    assert content(cache) == before and len(fetched(sharded)) == SHARDS - 2


def test_a_kept_source_serves_the_next_scheme(sharded):
    assert "kept in" in pull(REPOSITORY, "--keep-source").err
    assert content(Slot(NAME).kept_source()) == content(sharded.folder)
    sharded.down = True
    assert pull(REPOSITORY, "--group-size", 64).json()["name"] == f"{REPOSITORY}:int4-g64"
    assert read_manifest(Slot(NAME, "int4-g64").folder).revision == COMMIT
    assert names("kept") == [f"{NAME}:source"] and not names("unfinished")
    localmla_here("rm", f"{NAME}:source", "--json").json()
    assert not names("kept") and len(names("installed")) == 2


def test_what_a_bare_name_means(hub):
    def scheme_of(name):
        return localmla_here("show", name, "--json").json()["scheme"]

    pull(REPOSITORY, "--scheme", "FP8").json()
    assert scheme_of(REPOSITORY) == "fp8"
    pull(REPOSITORY, "--scheme", "none").json()
    assert f"{REPOSITORY}:fp8, {REPOSITORY}:none" in localmla_here("rm", REPOSITORY).refusal()
    hub.down = True
    assert pull(f"{REPOSITORY}:none", "--scheme", "int4").json()["name"] == REPOSITORY
    assert scheme_of(REPOSITORY) == "int4" and scheme_of(f"{REPOSITORY}:none") == "none"
    assert names("installed") == [NAME, f"{NAME}:fp8", f"{NAME}:none"]
    plans = [
        localmla_here("plan", *model, "--device", "cpu", "--json").json()["weight_bytes"]
        for model in ([NAME], [f"{NAME}:fp8"], [NAME, "--scheme", "fp8"], [f"{NAME}:none"])
    ]
    assert plans[0] < plans[1] == plans[2] < plans[3]
    assert "disagree" in pull(f"{REPOSITORY}:w8a8", "--scheme", "nf4").refusal()
    assert "is not installed" in localmla_here("rm", f"{NAME}:w8a8").refusal()
    localmla_here("rm", f"{NAME}:fp8", "--json").json()
    assert names("installed") == [NAME, f"{NAME}:none"]


def test_rm_removes_only_what_is_named(hub):
    pull(REPOSITORY, "--group-size", 64).json()
    assert "There is" in localmla_here("show", f"{NAME}:int4").refusal()
    pull(f"{NAME}:int4-g64", "--name", f"{NAME}:int4-calibrated").json()
    Slot(NAME).download.claim(COMMIT, ["config.json"])
    for other in (":int4", ":w8a9", "/other.gguf", "/other.gguf:int4-g64"):
        assert "Error" in localmla_here("rm", NAME + other).refusal()
    assert len(names("installed")) == 2 and names("unfinished") == [NAME]


def test_a_source_is_kept_for_a_model_that_is_installed(hub):
    pull(REPOSITORY).json()
    assert "kept in" in pull(REPOSITORY, "--keep-source").err
    assert content(Slot(NAME).kept_source()) == content(hub.folder)


def test_a_bare_name_is_never_its_own_original(tiny_chat, tmp_path, monkeypatch):
    pull(tiny_chat, "--name", tiny_chat.name).json()
    with pytest.raises(InputError, match="folder that it was made from"):
        original_folder(tiny_chat.name, Terminal(), print)
    monkeypatch.chdir(tmp_path)
    assert original_folder(tiny_chat.name, Terminal(), print).samefile(tiny_chat)


def test_values_that_are_kept_go_beside_int4(tiny_chat):
    folder = tiny_chat.with_name("eight")
    localmla_here("quantize", tiny_chat, "--out", folder, "--scheme", "w8a8", "--json").json()
    change_json(folder / "localmla.json", quality={"kl_mean": 10**400, "tokens": 1234})
    assert "1,234" in localmla_here("show", folder).out
    (folder / "localmla.json").unlink()
    pull(folder, "--scheme", "int4").json()
    assert pull(folder).json()["name"] == "local/eight:w8a8"


def test_an_index_names_only_files_of_its_repository(sharded):
    places = {"up": "absent", "other": shard(1)}
    write_json(sharded.folder / "model.safetensors.index.json", {"weight_map": places})
    assert "has no absent" in pull(REPOSITORY).refusal()


def test_load_and_bench_take_a_scheme(hub):
    with localmla.load(f"{REPOSITORY}:w8a8", device="cpu") as model:
        assert model.logits([1, 2]).isfinite().all()
    assert names("installed") == [f"{NAME}:w8a8"]
    work = "--prompt-tokens", 4, "--tokens", 2, "--repeats", 1, "--device", "cpu", "--json"
    real, wide = (
        localmla_here("bench", NAME, *choice, *work).json()["bytes_per_token"]
        for choice in ([], ["--random-weights", "--scheme", "none"])
    )
    assert 1.5 * real < wide
    assert "MODEL:fp8" in localmla_here("bench", NAME, "--scheme", "fp8").refusal()


@pytest.mark.parametrize(("missing_gb", "offered"), [(61, True), (5, False)])
def test_a_ready_quantized_repository_is_offered_while_it_is_smaller(missing_gb, offered, capsys):
    approver(Terminal(), yes=True)(Cost("qwen3-30b-a3b", missing_gb * 10**9, 18 * 10**9))
    assert ("localmla pull Qwen/Qwen3-30B-A3B-GPTQ-Int4" in capsys.readouterr().err) == offered


def test_a_folder_is_fit_to_share_and_installs_unchanged(hub, tmp_path):
    change_json(hub.folder / "config.json", _name_or_path=str(tmp_path))
    change_json(hub.folder / "tokenizer_config.json", tokenizer_file=str(tmp_path / "t.json"))
    text, out = tmp_path / "notes.txt", tmp_path / "out"
    text.write_text("The ferry leaves at nine. " * 40)
    made = localmla_here("quantize", REPOSITORY, "--out", out, "--calibration-data", text)
    assert "Bits per weight" in made.out and "experts" in made.out and "of disk" in made.err
    plain, files = undisturbed(tmp_path), content(out)
    weights = "model-00001-of-00001.safetensors"
    assert files[weights] != plain[weights] and len(files[weights]) == len(plain[weights])
    assert not any(str(tmp_path).encode() in data or b"ferry" in data for data in files.values())
    assert files["LICENSE"] == b"Be kind.\n" and b'license: "apache-2.0"' in files["README.md"]
    record_quality(out, {"kl_mean": 0.0123})
    (out / "README.md").write_text("A card of my own.")
    hub.repositories["friend/tiny"] = Files(out)
    for source, name in ((out, "from-disk"), ("friend/tiny", "from-hub")):
        assert pull(source, "--name", name).json()["name"] == f"{name}:int4-calibrated"
        assert content(Slot(name, "int4-calibrated").folder) == content(out)
    shown = localmla_here("show", "from-hub:int4").out
    assert all(fact in shown for fact in (REPOSITORY, COMMIT, "apache-2.0", "GPTQ", "0.0123"))

    (out / weights).write_bytes(files[weights][:-1] + b"?")
    (out / "LICENSE").unlink()
    checked = localmla_here("verify", out, "--json")
    assert checked.status == 1 and "pull or quantize it again" in checked.err
    assert json.loads(checked.out)["problems"] == {"LICENSE": "missing", weights: "changed"}
    assert f"{weights} is changed" in pull("friend/tiny", "--name", "bad").refusal()
    change_json(out / "localmla.json", sha256={"../notes.txt": "0"})
    assert "files beside it" in pull(out, "--name", "bad").refusal()
    assert len(names("installed")) == 2


@pytest.mark.parametrize(
    ("lines", "licence"),
    [
        ("license: 'mit'", "mit"),
        ("license: [mit]", "mit"),
        ("license:\r\n  - mit", "mit"),
        ("license:\n  mit", "mit"),
        ("license:\nlanguage: en", None),
    ],
)
def test_the_licence_is_the_cards_own(lines, licence, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{lines}\n---\n", "utf-8-sig")
    assert licence_terms([tmp_path]).get("license") == licence


def test_a_name_is_never_taken_over(tiny_chat):
    pull(tiny_chat, "--name", "Mine").json()
    assert "installed already" in pull(tiny_chat, "--name", "mine").refusal()
    assert pull(tiny_chat, "--name", "mine:big", "--scheme", "w8a8").json()["name"] == "mine:big"
    for name in ("../up", "a--b", "", "mine:source", "a/b/c"):
        assert "cannot be a model's name" in pull(tiny_chat, "--name", name).refusal()
    assert names("installed") == ["mine", "mine:big"]


def test_gguf_from_the_hub_takes_only_small_files_from_its_base(hub, tmp_path):
    base = write_folder(tmp_path / "base", GGUF_MODELS["granite"])
    write_tokenizer(base)
    (folder := tmp_path / "gguf/BF16").mkdir(parents=True)
    parts = [shutil.copy(part, folder) for part in sorted(FIXTURES.glob("granite-bf16-*"))]
    shutil.copy(FIXTURES / "granite.gguf", folder.parent)
    hub.repositories |= {"makers/base": Files(base), "friend/gguf": Files(folder.parent)}
    converted = ("--base", "makers/base", "--keep-source", "--scheme", "int4")
    assert "several GGUF models" in pull("friend/gguf", *converted).refusal()
    assert pull("friend/gguf/granite.gguf", *converted, "--name", "whole").json()["name"] == "whole"
    split = "friend/gguf/BF16/granite-bf16-00001-of-00003.gguf"
    assert pull(split, *converted).json()["name"] == "friend/gguf"
    assert len(content(Slot("friend/gguf").kept_source())) == len(parts) + 1
    assert not fetched(hub) and read_manifest(Slot("friend/gguf").folder).base == "makers/base"


def test_an_adapter_from_the_hub_is_merged_as_its_base_streams(sharded, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    down, up = torch.randn(2, 64), torch.randn(64, 2)
    factors = {"A": down, "B": up}
    save_file(
        {f"base_model.model.{OUTPUT}.lora_{side}.weight": t for side, t in factors.items()},
        folder / "adapter_model.safetensors",
    )
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    write_json(folder / "adapter_config.json", {**settings, "base_model_name_or_path": REPOSITORY})
    sharded.repositories["friend/adapter"] = Files(folder)
    assert pull("friend/adapter", "--scheme", "none").json()["name"] == "friend/adapter:none"
    merged, base = Checkpoint(Slot("friend/adapter", "none").folder), Checkpoint(sharded.folder)
    entry = base.inventory.mixer(2)["o_proj"]
    assert error(merged.matrix(entry).expand(), base.matrix(entry).expand() + up @ down) < 0.005
    assert len(fetched(sharded)) == SHARDS + 1 and not names("unfinished")


def test_mistaken_options_cost_no_download(hub, tmp_path, home):
    (tmp_path / "rules.toml").write_text('[[rule]]\nlayers = 3\nscheme = "none"')
    (tmp_path / "empty.txt").touch()
    mistakes = {
        ("--scheme", "w8a9"): "Did you mean w8a8?",
        ("--scheme", "fp8", "--group-size", 64): "no group size",
        ("--group-size", 48): "32, 64, 128",
        ("--scheme", "fp8", "--calibrate"): "fp8 has none",
        ("--calibration-data", tmp_path / "empty.txt"): "holds no text",
        ("--recipe", tmp_path / "rules.toml"): "layers are 0 to 2",
        ("--recipe", tmp_path / "absent.toml"): "absent.toml",
        ("--calibration-data", "~notes.txt"): "~notes.txt is not a file",
        ("--base", REPOSITORY): "Leave out --base",
    }
    for arguments, named in mistakes.items():
        assert named in pull(REPOSITORY, *arguments).refusal()
    assert "disagree" in pull(f"{REPOSITORY}:int4-g64", "--group-size", 128).refusal()
    assert "Did you mean int4?" in pull(f"{REPOSITORY}:int5").refusal()
    assert not fetched(hub) and not list(home.glob("models/*"))
