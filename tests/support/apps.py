"""Folders as Ollama, LM Studio, llama.cpp and huggingface_hub lay them out."""

import functools
import hashlib
import json

from localmla.store.apps import ollama
from tests.support.gguf_files import Contents, random_model

_VARIABLES = ("LOCALMLA_APPS", "OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME", "HF_HOME")
LIBRARY = "registry.ollama.ai/library"


@functools.cache
def _model(element):
    return random_model(lambda _: element, width=64)


def model(tokens=None, element="q8_0", **metadata):
    """With `tokens`, every prompt has just so many, which tells the model from others."""
    changes = {key.replace("__", "."): value for key, value in metadata.items()}
    if tokens:
        changes |= {
            "tokenizer.chat_template": f"{{{{ 'x' * {tokens} }}}}",
            "tokenizer.ggml.add_bos_token": False,
        }
    return Contents(changes, {}).changed(
        _model(element).metadata | changes, _model(element).tensors
    )


def write(contents, path, parts=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    return contents.write(path, parts)


class Apps:
    def __init__(self, root, monkeypatch):
        self.root, self.home, self.system = root, root / "user", root / "system"
        self.home.mkdir(parents=True)
        for name in (*_VARIABLES, "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.setattr(ollama, "SYSTEM", self.system)
        self.ollama_folder = self.home / ".ollama/models"
        self.hub_folder = self.home / ".cache/huggingface/hub"

    def state(self):
        """Differs after any write."""
        seen = {path: path.lstat() for path in self.root.rglob("*")}
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in seen.items()}

    def ollama(self, name, contents, folder=None, **layers):
        """`name` is the manifest's path, which may leave out the library. Returns the weights."""
        folder = folder or self.ollama_folder
        scratch = write(contents, self.root / "scratch")
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in layers.items()}
        blobs = {"model": scratch.read_bytes(), **{k: text.encode() for k, text in texts.items()}}
        listed, paths = [], []
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            paths.append(put(folder / "blobs" / f"sha256-{digest}", data))
            media = f"application/vnd.ollama.image.{kind}"
            listed.append({"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)})
        path = f"{LIBRARY}/{name}" if name.count("/") == 1 else name
        put(folder / "manifests" / path, json.dumps({"schemaVersion": 2, "layers": listed}))
        return paths[0]

    def lm_studio(self, path, contents, parts=1):
        return write(contents, self.home / ".lmstudio/models" / path, parts)

    def hub(self, repository, file, contents, parts=1, commit="a" * 40, cache=None):
        first = write(contents, self.snapshot(repository, commit, cache) / file, parts)
        self.link_to_blobs(self.snapshot(repository, commit, cache))
        return first

    def snapshot(self, repository, commit="a" * 40, cache=None):
        folder = (cache or self.hub_folder) / f"models--{repository.replace('/', '--')}"
        put(folder / "refs/main", commit)
        return folder / "snapshots" / commit

    def link_to_blobs(self, snapshot):
        for path in [p for p in snapshot.rglob("*") if p.is_file() and not p.is_symlink()]:
            data = path.read_bytes()
            blob = put(snapshot.parents[1] / "blobs" / hashlib.sha256(data).hexdigest(), data)
            path.unlink()
            path.symlink_to(blob)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
