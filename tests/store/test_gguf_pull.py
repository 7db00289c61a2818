"""`pull org/name:TYPE`, from a hub with a repository laid out as Unsloth's are."""

import shutil
from pathlib import Path

import pytest

from localmla.engine.planning.budget import Budget
from localmla.files import written_bytes
from localmla.reporting import Reporter
from localmla.sizes import GIB, KIB
from localmla.store import install, pieces, retrying
from localmla.store.exports import kept_export
from localmla.store.fit import where_it_runs
from localmla.store.gguf_choice import Choice, best_of
from localmla.store.gguf_tags import Tagged
from tests.store.support import NAME, answer, listed, plant, prompt_tokens, pull, rm, survive, tree
from tests.support.apps import model, put, write
from tests.support.cli import localmla_here
from tests.support.gguf_files import Raw
from tests.support.hub import COMMIT, Files

GGUFS, LOWER = "friend/Tiny-GGUF", "friend/tiny-gguf"
SPLIT = "UD-Q4_K_XL/Tiny-UD-Q4_K_XL-00001-of-00003.gguf"
INSTALLED = Path(__file__).parents[1] / "fixtures/installed-gguf"


@pytest.fixture
def files(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", (16 * KIB, 16 * KIB))
    monkeypatch.setattr(retrying, "PAUSES_S", (0,))
    folder = tmp_path / "ggufs"
    write(model(4, "q4_0"), folder / "Tiny-Q4_K_M.gguf")
    write(model(5, "q5_0"), folder / "UD-Q4_K_XL/Tiny-UD-Q4_K_XL.gguf", parts=3)
    write(model(8, "q8_0"), folder / "Tiny.Q8_0.gguf")
    write(model(16, "bfloat16"), folder / "BF16/Tiny-BF16.gguf", parts=2)
    for name in ("mmproj-F16.gguf", "imatrix_unsloth.gguf", "LICENSE", "config.json"):
        put(folder / name, "Not a model.")
    hub.repositories[LOWER] = Files(folder)
    return folder


def test_the_file_is_installed_unchanged_and_runs_with_no_network(files, hub):
    installed = pull(f"{GGUFS}:Q4_K_M").json()
    assert (installed["name"], installed["scheme"]) == (f"{GGUFS}:q4_k_m", "q4_k_m")
    kept = tree(Path(installed["path"]))
    assert kept.keys() == {"Tiny-Q4_K_M.gguf", "LICENSE", "localmla.json"}
    assert kept["Tiny-Q4_K_M.gguf"] == (files / "Tiny-Q4_K_M.gguf").read_bytes()
    requests = hub.requests
    for name in (GGUFS, f"hf.co/{LOWER}:q4_k_m", f"{GGUFS}/Tiny-Q4_K_M.gguf"):
        assert prompt_tokens(name) == 4
    assert pull(f"{GGUFS}:Q4_K_M").json() == installed and hub.requests == requests
    shown = localmla_here("show", GGUFS, "--json").json()
    assert (shown["source"], shown["revision"], shown["licence_files"]) == (
        GGUFS,
        COMMIT,
        ["LICENSE"],
    )
    assert not listed("unfinished")


@pytest.mark.parametrize(
    "name",
    [
        f"hf.co/{GGUFS}:UD-Q4_K_XL",
        f"HuggingFace.co/{GGUFS}:q4_k_xl",
        f"https://huggingface.co/{GGUFS}/tree/main/UD-Q4_K_XL",
        f"https://huggingface.co/{GGUFS}/resolve/main/{SPLIT}?download=true",
        f"https://huggingface.co/{GGUFS}?show_file_info={SPLIT.replace('/', '%2F')}",
        f"{GGUFS}/{SPLIT.replace('00001', '00002')}",
    ],
)
def test_every_spelling_gets_all_the_parts_once(name, files, hub):
    installed = pull(name).json()
    assert installed["name"] == f"{GGUFS}:ud-q4_k_xl"
    assert tree(Path(installed["path"])).items() >= tree(files / "UD-Q4_K_XL").items()
    hub.down = True
    assert localmla_here("show", name, "--json").json()["path"] == installed["path"]


def test_a_second_name_for_an_installed_file_downloads_nothing(files, hub):
    installed, hub.sent_bytes = pull(f"{GGUFS}:UD-Q4_K_XL").json(), 0
    assert pull(f"{GGUFS}:Q4_K_XL").json()["path"] == installed["path"] and hub.sent_bytes < KIB


def test_types_stand_side_by_side(files):
    assert [prompt_tokens(f"{GGUFS}:{tag}") for tag in ("Q8_0", "UD-Q4_K_XL")] == [8, 5]
    assert listed("installed") == [f"{LOWER}:q8_0", f"{LOWER}:ud-q4_k_xl"]
    assert "Name one" in answer(GGUFS).refusal() and "Name one" in rm(GGUFS).refusal()
    assert "is not installed" in rm(f"{GGUFS}/Tiny-Q4_K_M.gguf").refusal()
    folder = Path(localmla_here("show", f"{GGUFS}:Q8_0", "--json").json()["path"])
    mine = plant(folder / "mine.gguf")
    assert prompt_tokens(f"{GGUFS}:Q8_0") == 8
    assert rm(f"hf.co/{GGUFS}:Q8_0").json()["freed_bytes"] > 100 * KIB and survive(mine)
    assert prompt_tokens(GGUFS) == 5
    assert rm(GGUFS).json() and not listed("installed")


def test_verify_finds_a_flipped_bit_in_any_part(files):
    folder = Path(pull(f"{GGUFS}:BF16").json()["path"])
    assert "intact" in localmla_here("verify", GGUFS).out
    data = bytearray((part := folder / "Tiny-BF16-00002-of-00002.gguf").read_bytes())
    data[-1] ^= 1
    part.write_bytes(data)
    assert f"{part.name} is changed" in localmla_here("verify", GGUFS).refusal()
    part.unlink()
    assert "makes way for a new pull" in pull(f"{GGUFS}:BF16").refusal()


def test_a_bare_repository_lists_its_models_and_recommends_one(files, monkeypatch):
    monkeypatch.setattr(Budget, "of", lambda _: Budget(None, 16 * GIB))
    pull(f"{GGUFS}:Q4_K_M").json()
    document = pull(GGUFS).json()
    sizes = {one["type"]: one["size_bytes"] for one in document["choices"]}
    assert list(sizes) == ["Q4_K_M", "UD-Q4_K_XL", "Q8_0", "BF16"]
    assert sizes["BF16"] == sum(path.stat().st_size for path in files.glob("BF16/*"))
    assert [one["installed"] for one in document["choices"]] == [True, False, False, False]
    assert document["recommended"] == f"{GGUFS}:Q8_0"
    shown = localmla_here("pull", f"hf.co/{GGUFS}")
    assert f"{SPLIT} and 2 more" in shown.out and f"localmla pull {GGUFS}:Q8_0" in shown.err
    assert rm(GGUFS).json() and not listed("unfinished")
    assert f"best for this machine is {GGUFS}:Q8_0" in answer(GGUFS).refusal()


@pytest.mark.parametrize(
    ("vram_gib", "ram_gib", "best"),
    [(80, 256, "Q8_0"), (24, 64, "Q5_K_M"), (16, 64, "Q8_0"), (8, 16, "Q4_K_M"), (0, 8, "IQ1_S")],
)
def test_the_recommendation_follows_the_machine(vram_gib, ram_gib, best):
    sizes_gb = {"IQ1_S": 9, "Q2_K": 11.3, "Q4_K_M": 18.6, "Q5_K_M": 21.7, "Q8_0": 32.5, "BF16": 61}
    budget = Budget(vram_gib * GIB or None, ram_gib * GIB)
    choices = [
        Choice(Tagged(tag, (f"a-{tag}.gguf",)), size * 1e9, where_it_runs(size * 1e9, budget))
        for tag, size in sizes_gb.items()
    ]
    assert best_of(choices).model.tag == best


def test_a_repository_with_one_model_needs_no_type(hub, tmp_path):
    write(model(3), tmp_path / "one/ggml-model.gguf")
    hub.repositories["friend/one"] = Files(tmp_path / "one")
    assert prompt_tokens("friend/one") == 3 and listed("installed") == [
        "friend/one:ggml-model.gguf"
    ]
    assert pull("friend/one").json()["name"] == "friend/one:ggml-model.gguf"


def test_what_cannot_run_is_refused_from_its_header(files, hub, home):
    ballast = {"ballast": Raw((2**20,), 0, bytes(2**22))}
    write(model(general__architecture="gemma9").changed((), ballast), files / "Tiny-Q6_K.gguf")
    odd = {"output.weight": Raw((261, 64), 139, bytes(2**22))}
    write(model().changed((), odd), files / "Tiny-IQ4_KS.gguf", parts=3)  # it is in the last
    write(model(), files / "Tiny-Q3_K_S.gguf", parts=2).unlink()
    write(model(tokenizer__ggml__pre="novel").changed((), ballast), files / "Tiny-Q2_K.gguf")
    refusals = {
        "Q2_K": "pre-tokenizer 'novel'",
        "Q6_K": "architecture 'gemma9'",
        "IQ4_KS": "139",
        "Q3_K_S": "lacks the part Tiny-Q3_K_S-00001-of-00002.gguf",
        "Q4KM": "Did you mean Q4_K_M?",
        "F16": "has no F16",
    }
    for tag, words in refusals.items():
        assert words in pull(f"{GGUFS}:{tag}").refusal()
    assert "has no GGUF model" in pull(f"{NAME}:Q4_K_M").refusal()
    assert "main branch" in pull(f"hf.co/{GGUFS}/blob/v2/{SPLIT}").refusal()
    assert hub.sent_bytes < 500 * KIB and not list(home.glob("models/*"))


def test_plan_reads_only_the_header(files, hub, home):
    planned = localmla_here("plan", f"{GGUFS}:BF16", "--json").json()["weight_bytes"]
    assert planned == localmla_here("plan", files / "BF16", "--json").json()["weight_bytes"]
    assert hub.sent_bytes < planned / 2 and not (home / "models").exists()


def test_a_stopped_pull_goes_on_though_another_type_came_between(files, hub, home, monkeypatch):
    whole, fetch = (files / "Tiny.Q8_0.gguf").read_bytes(), pieces.Fetcher.fetch

    def until_the_last(fetcher, piece):
        if piece.file == "Tiny.Q8_0.gguf" and piece.stop == len(whole):
            raise OSError(28, "No space left on device")
        return fetch(fetcher, piece)

    with monkeypatch.context() as patch:
        patch.setattr(pieces.Fetcher, "fetch", until_the_last)
        assert "disk is full" in pull(f"{GGUFS}:Q8_0").refusal()
    assert pull(f"{GGUFS}:Q4_K_M").json() and listed("unfinished") == [LOWER]
    hub.downloads.clear()
    folder = Path(pull(f"{GGUFS}:Q8_0").json()["path"])
    header, last = (start for name, start in hub.downloads if name.endswith(".gguf"))
    assert header == 0 and len(whole) - last <= 16 * KIB
    assert (folder / "Tiny.Q8_0.gguf").read_bytes() == whole and not listed("unfinished")


def test_a_pull_needs_no_room_for_a_second_copy(files, home, monkeypatch):
    size = (files / "Tiny.Q8_0.gguf").stat().st_size
    usage = shutil.disk_usage(files)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size - 1))
    assert "This needs" in pull(f"{GGUFS}:Q8_0").refusal()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size + KIB))
    monkeypatch.setattr(shutil, "copyfile", None)
    assert pull(f"{GGUFS}:Q8_0").json() and written_bytes(home / "models") < size + 8 * KIB


def test_a_file_that_does_not_match_the_hubs_checksum_is_not_installed(files, hub):
    hub.repositories[LOWER].checksum = lambda name: "0" * 64
    assert "damaged twice" in pull(f"{GGUFS}:Q8_0").refusal() and not listed("installed")


def test_a_scheme_converts_the_file_from_the_hub(files):
    assert pull(f"{GGUFS}:Q8_0", "--scheme", "int4").json()["name"] == GGUFS
    assert prompt_tokens(GGUFS) == 8 and listed("installed") == [LOWER]


def test_rm_takes_the_export_of_an_installed_file_with_it(files, home):
    pull(f"{GGUFS}:Q8_0").json()
    export = kept_export(install.installed(GGUFS), Reporter())
    assert prompt_tokens(export) == 8 and rm(GGUFS).json() and not export.exists()


def test_the_first_layout_still_opens(home):
    shutil.copytree(INSTALLED, home / "models/friend--tiny-gguf/ud-q4_k_xl")
    assert localmla_here("verify", f"{GGUFS}:Q4_K_XL").status == 0
    assert prompt_tokens(f"{GGUFS}/UD-Q4_K_XL/Tiny-UD-Q4_K_XL-00002-of-00002.gguf") == 5
    assert rm(GGUFS).json() and not list(home.glob("models/*"))
