"""localmla deletes only what it wrote, and nothing through a link."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import localmla
from localmla.quant import results
from localmla.reporting import Reporter
from localmla.store.exports import kept_export
from localmla.store.runnable import Runnable
from tests.store.support import NAME, ROOT, UNFINISHED, listed, plant, pull, rm, survive, tree
from tests.support.cli import localmla_here
from tests.support.hub import COMMIT


@pytest.mark.parametrize("link", ["mine", "mine/int4", "mine/source", "mine/download"])
def test_rm_follows_no_link(link, source, home, tmp_path):
    """Not even to a folder that localmla has written."""
    made = tmp_path / "theirs/int4"
    localmla_here("quantize", source, "--out", made, "--json").json()
    shutil.copytree(source, made.parent / COMMIT)
    before, path = tree(made.parent), home / "models" / link
    path.parent.mkdir(parents=True)
    path.symlink_to(made if link == "mine/int4" else made.parent)
    for name in ("mine", "mine:int4", "mine:source"):
        rm(name).refusal()
    assert tree(made.parent) == before and path.is_symlink()
    if link in ("mine", "mine/int4"):
        assert f"{path} is a link" in rm("mine").refusal()


def test_the_folder_of_all_models_may_be_a_link(home, tmp_path):
    theirs = plant(tmp_path / "disk/notes.txt", tmp_path / "disk/album/photo.jpg")
    home.mkdir()
    (home / "models").symlink_to(tmp_path / "disk")
    before = tree(tmp_path / "disk")
    pull(NAME).json()
    assert rm(NAME).json()["freed_bytes"] and rm("album").refusal()
    assert tree(tmp_path / "disk") == before and survive(theirs)


def test_originals_that_lie_in_a_models_place_stay(source, home):
    mine = shutil.copytree(source, home / "models/mine")
    shutil.copytree(source, mine / "source/original")
    plant(mine / "download/main/config.json", mine / "notes/a.txt", mine / ".git/HEAD")
    (mine / "empty").mkdir()
    before = tree(mine)
    pull(mine, "--name", "mine").json()
    assert listed("installed") == ["mine"] and not listed("unfinished") and not listed("kept")
    assert localmla_here("rm", "mine").out.startswith("Removed mine,") and tree(mine) == before
    assert "not installed" in rm("mine").refusal() and tree(mine) == before


@pytest.mark.parametrize("file", ["int4/config.json", "int4", ".int4.partial/config.json"])
def test_pull_refuses_a_place_that_is_the_users(file, source, hub, home):
    [theirs] = plant(home / "models/foo" / file)
    for model in (NAME, source):
        assert f"models/foo/{file.split('/')[0]}" in pull(model, "--name", "foo").refusal()
    assert survive([theirs]) and not [name for name, _ in hub.downloads if "-of-" in name]


def test_a_bare_name_never_removes_the_users_copy_of_a_model():
    folder = Path(pull(NAME).json()["path"])
    backup = shutil.copytree(folder, folder.with_name("backup"))
    before = tree(backup)
    rm(NAME).json()
    assert f"localmla rm {NAME}:backup" in rm(NAME).refusal() and tree(backup) == before
    rm(f"{NAME}:backup").json()
    pull(f"{NAME}:w8a8").json()
    assert rm(NAME).json() and not listed("installed")


def test_what_the_user_added_to_a_model_stays_and_is_named(home, tmp_path):
    folder = Path(pull(NAME).json()["path"])
    theirs = plant(folder / "chat_template.jinja", folder / "lora/config.json", tmp_path / "t.json")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").symlink_to(tmp_path / "t.json")
    removed = rm(NAME)
    assert removed.json()["freed_bytes"] and "chat_template.jinja" in removed.err
    assert {p.name for p in folder.iterdir()} == {"chat_template.jinja", "lora", "tokenizer.json"}
    assert not listed("installed") and not listed("unfinished")
    assert "chat_template.jinja" in pull(NAME).refusal() and survive(theirs)


@pytest.mark.parametrize("manifest", ["", "[]", '{"sha256": {"../../../t.json": "0"}}'])
def test_a_damaged_manifest_makes_nothing_ours(manifest, home):
    theirs = plant(home / "models/mine/int4/config.json", home / "t.json")
    (home / "models/mine/int4/localmla.json").write_text(manifest)
    assert "config.json" in rm("mine").err and survive(theirs)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("ending", [rm, pull])
def test_what_the_user_put_among_unfinished_files_stays(version, ending, home):
    root = shutil.copytree(UNFINISHED / f"version-{version}", home / ROOT)
    names = ["notes.txt", "download/notes.txt", "download/main/config.json"]
    names += [f"download/{COMMIT}/tuned.safetensors", *[".int4.partial/notes.txt"] * (ending is rm)]
    theirs = plant(*(root / name for name in names))
    ending(NAME).json()
    left = {name for name, data in tree(root).items() if data and not name.startswith("int4/")}
    assert left == set(names) and survive(theirs) and not listed("unfinished")


def test_a_kept_source_is_replaced_and_removed_around_the_users_files(hub, home, tmp_path):
    kept = home / ROOT / "source"
    pull(NAME, "--keep-source").json()
    theirs = plant(kept / COMMIT / "LICENSE", kept / "mine/config.json")
    (kept / COMMIT / "config.json").unlink()
    hub.latest = "b" * 40
    (tmp_path / "text.txt").write_text("The ferry leaves at nine. " * 9)
    measure = "eval", NAME, "--against", NAME, "--text", tmp_path / "text.txt", "--device", "cpu"
    localmla_here(*measure, "--json").json()
    assert survive(theirs) and tree(kept / hub.latest) == tree(hub.folder)
    rm(f"{NAME}:source").json()
    assert set(tree(kept)) == {COMMIT, f"{COMMIT}/LICENSE", "mine", "mine/config.json"}


def test_a_source_that_was_kept_without_a_record_is_used_and_removed(source, hub, home):
    kept = shutil.copytree(source, home / ROOT / "source" / COMMIT)
    shard, index = kept / "model-00002-of-00004.safetensors", kept / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, "layers-0.safetensors"))
    shard.rename(kept / "layers-0.safetensors")
    theirs, hub.down = plant(kept / "notes.txt"), True
    assert listed("kept") == [f"{NAME}:source"] and pull(NAME).json()
    rm(f"{NAME}:source").json()
    assert set(tree(kept)) == {"notes.txt"} and survive(theirs) and not listed("kept")


def test_a_download_overwrites_no_file_of_the_users(home):
    pull(NAME, "--keep-source").json()
    rm(f"{NAME}:source").json()
    (home / ROOT / "source").symlink_to(plant(home / "theirs/notes.txt")[0].parent)
    assert "source is in the way" in pull(NAME, "--keep-source").refusal()
    assert set(tree(home / "theirs")) == {"notes.txt"}


@pytest.mark.parametrize("command", ["quantize", "export"])
@pytest.mark.parametrize("file", [".out.partial/config.json", "out/.partial/config.json"])
def test_a_hidden_folder_of_the_users_is_not_taken_for_unfinished_work(command, file, source):
    theirs = plant(source.parent / file)
    for _ in range(2):
        refusal = localmla_here(command, source, "--out", source.parent / "out").refusal()
        assert str(theirs[0].parent) in refusal and survive(theirs)


def test_a_file_that_arrives_during_the_work_is_not_overwritten(hub, tmp_path):
    (out := tmp_path / "out").mkdir()
    hub.watch = lambda *_: plant(out / "README.md") and None
    assert "README.md" in localmla_here("quantize", NAME, "--out", out).refusal()
    assert survive([out / "README.md"])


def test_caches_make_room_only_among_their_own_files(home, monkeypatch):
    model = Path(pull(NAME).json()["path"])
    export = kept_export(Runnable(model), Reporter())
    theirs = plant(
        export / "notes.txt", export.parent / "a/config.json", home / "cache/results-1/a"
    )
    (model / "README.md").write_text("Changed, so that it is exported again.")
    assert (
        kept_export(Runnable(model), Reporter()) != export and not (export / "config.json").exists()
    )
    rm(NAME).json()
    monkeypatch.setattr(results, "MOST_BYTES", 0)
    results.remembered("test", 1, lambda: torch.zeros(1), Reporter())
    assert survive(theirs) and not list(export.parent.rglob("*.safetensors"))


def test_no_code_deletes_a_tree():
    sources = Path(localmla.__file__).parent.rglob("*.py")
    assert not [path for path in sources if re.search("rmtree|removedirs", path.read_text())]
