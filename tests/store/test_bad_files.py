"""Files that are not what their names say, and names that are no file's."""

import shutil

import pytest

from tests.store.support import NAME, listed, pull
from tests.support.cli import localmla_here
from tests.support.tiny import write_json

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2669283096\n"
SHARD, INDEX = "model-00002-of-00004.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    "file", [SHARD, INDEX, "pytorch_model.bin", "tokenizer.json", "config.json"]
)
def test_a_git_lfs_pointer_is_named(file, source, tmp_path):
    if file == "pytorch_model.bin":
        (source / INDEX).unlink()
    (source / file).write_text(POINTER)
    for arguments in (
        ("pull", source),
        ("pull", NAME),
        ("export", source, "--out", tmp_path / "out"),
        ("run", source, "Hi", "--device", "cpu"),
    ):
        refusal = localmla_here(*arguments).refusal()
        assert file in refusal and "is a Git LFS pointer" in refusal and "git lfs pull" in refusal
    assert not listed("installed")


def test_a_gguf_file_may_be_a_pointer_too(source, tmp_path):
    (tmp_path / "model.gguf").write_text(POINTER)
    assert "Git LFS pointer" in pull(tmp_path / "model.gguf", "--base", source).refusal()


def test_a_pointer_that_is_never_read_does_no_harm(source):
    for file in ("pytorch_model.bin", "tokenizer.model", "tiktoken.model"):
        (source / file).write_text(POINTER)
    assert pull(source).json()


def test_a_file_name_holds_no_backslash(source):
    shutil.copy(source / SHARD, source / "..\\outside.safetensors")
    write_json(source / INDEX, {"weight_map": {"a": "..\\outside.safetensors"}})
    for model in (source, NAME):
        assert "files beside it" in pull(model).refusal()
