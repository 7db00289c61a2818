"""Tiny folders in any formats, and their exports as GGUF files."""

import json
import re
import string
import zlib

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.formats.codecs.ggml import random_blocks
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.export.gguf.file import write_gguf
from localmla.reporting import Reporter
from tests.support.expanded import Expanded
from tests.support.gguf_cases import TOKENS, VOCABULARY, original_weights
from tests.support.sources import entries_of, rounded, store

INT4, INT8, FLOAT16 = Format("int4", 32), Format("int8", 32), Format("float16")


class Notices(Reporter):
    def __init__(self):
        self.texts = []

    def notice(self, text):
        self.texts.append(text)


def as_int4(entry):
    """Like the scheme, it has more bits outside the experts."""
    return INT4 if entry.role == "expert" else INT8


def factor_by_mlp(name):
    """NVFP4's. A gate has the same as its up matrix, as when the two are published as one."""
    return 0.1 + zlib.crc32(re.sub("gate_proj$", "up_proj", name).encode()) % 16 / 32


def write_source(folder, config, format_of=as_int4, factor_of=factor_by_mlp):
    """The weights that llama.cpp's converter was given, and a token for each of some letters."""
    matrices = {entry: _matrix(entry, format_of, factor_of) for entry in entries_of(config)}
    store(folder, config, matrices)
    tokens = ["ab", *string.ascii_lowercase][:VOCABULARY]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def add_a_merge(folder):
    """To `tiny`'s tokenizer, in the place of a byte that UTF-8 never has."""
    pipeline = json.loads((path := folder / "tokenizer.json").read_text())
    model = pipeline["model"]
    model["vocab"]["ll"], model["merges"] = model["vocab"].pop("\xff"), [["l", "l"]]
    path.write_text(json.dumps(pipeline))
    return folder


def _matrix(entry, format_of, factor_of):
    weights = original_weights(entry)
    if entry.role in ("vector", "router", "table"):
        return Matrix.plain(weights)
    (rows, columns), format = entry.shape, format_of(entry)
    if not format.block:
        return rounded(weights.float(), format)
    random = np.random.default_rng(zlib.crc32(entry.name.encode()))
    factor = factor_of(entry.name) if format.element == "nvfp4" else 1.0
    count, size = rows * columns // format.group, columns**-0.5 / factor
    blocks = random_blocks(format.element, count, size, random)
    return Matrix.of_blocks(format.element, blocks.view(rows, -1), factor)


def export(folder, **options):
    """Returns the file, and the notices."""
    write_gguf(folder, file := folder.with_suffix(".gguf"), notices := Notices(), **options)
    return file, notices.texts


def exact_logits(path):
    engine = start_engine(Expanded(Checkpoint(path)), Options("cpu", 1, context=256), Reporter())
    return engine.logits(TOKENS)
