"""Awkward texts, and GGUF files that hold only a vocabulary, made so that every split shows."""

import functools
import itertools
import json
import random
import struct
import zlib

from localmla.chat.gguf.pre_tokenizers import PRE_TOKENIZERS
from localmla.chat.tokenizer import BYTE_OF_LETTER, SPACE

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # as GGUF numbers them
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\xfc"]
WHOLE_WORDS = ["Hello", "return"]  # no merge leads to them

_SAMPLES = (
    "Hello world the I a camelCase HTTPServer snake_case return naïve ÉCOLE Über straße ǅa",
    "Привет людиЛюди Ελλάς ქარ 中文 字 日本語 ひらがな カタカナー 々 𠀀 한국어 مرحبا שלום",
    "नमस्ते สวัสดี e\u0301 \u0301 Việt ʰ \U0001d400 \uff21\uff42",
    "1 12 123 1234 1234567 3.14 ٣٤ ² ½ Ⅷ \uff11 \u3007",
    "'s 'S 't 'Re 've 'm 'LL 'll 'd 'x ' '\u017f \u2019s",
    '. , ! ?! ... ---- == -> :: // / \\ _ __ ( ) {} [ ]; < > </ | ` ``` ~ ^ $ + # @ "',
    "。 \uff0c \uff01 、 “ … — । € ± © \u2581",
    "😀 👍🏽 👨\u200d👩\u200d👧 🇳🇴 ❤\ufe0f \u200b \ufeff \xad \ue000 \U000f0000 \ufffd",
    "\x01 \x04 \x1b \x7f",
)
_WORDS = [word for line in _SAMPLES for word in line.split(" ")]
_BLANKS = [
    *[" "] * 8,
    *["\n"] * 3,
    *("  ", "    ", " " * 19, "\n\n", "\n" * 5, "\r\n", "\r", "\t", "\t\t", "\v", "\f", "\x1c"),
    *("\x85", "\xa0", "\u1680", "\u2003", "\u2028", "\u202f", "\u3000"),
]


def awkward_texts(count, seed=0, specials=(*CONTROLS, *USER_TOKENS)):
    """Mixed scripts, code, emoji, odd white space and special tokens."""
    chance = random.Random(seed)
    pools = [_WORDS, _BLANKS, list(specials)]
    for _ in range(count):
        chosen = chance.choices(pools, [20, 10, 1], k=chance.randint(1, 14))
        yield "".join(map(chance.choice, chosen))


def _pieces(texts, sizes, seed):
    """Shuffled, and cut with no regard to words."""
    cuts = ((text, at, size) for text in texts for size in sizes for at in range(len(text)))
    pieces = sorted({text[at : at + size] for text, at, size in cuts if at + size <= len(text)})
    random.Random(seed).shuffle(pieces)
    return pieces


def _with_specials(tokens, types):
    specials = dict.fromkeys(CONTROLS, CONTROL) | dict.fromkeys(USER_TOKENS, USER_DEFINED)
    kinds = dict(zip(tokens, types, strict=True)) | specials
    kinds |= {f"[PAD{n}]": UNUSED for n in range(len(kinds), len(kinds) + 3)}
    return {
        "tokens": list(kinds),
        "token_type": list(kinds.values()),
        "bos_token_id": list(kinds).index("<s>"),
        "eos_token_id": list(kinds).index("<|im_end|>"),
    }


@functools.cache
def byte_level():
    """The keys under `tokenizer.ggml`. Like SmolLM2, it has no token for the byte 4."""
    letter_of = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    letters = [chr(letter_of.get(byte, byte)) for byte in range(256) if byte != 4]
    parts = (part for text in awkward_texts(300) for part in text.encode().split(b"\4"))
    pairs = _pieces([part.decode("latin-1").translate(letter_of) for part in parts], [2], 1)
    tokens = [*letters, *pairs, *WHOLE_WORDS]
    keys = _with_specials(tokens, [NORMAL] * len(tokens))
    return {"model": "gpt2", "pre": "qwen2", "merges": list(map(" ".join, pairs)), **keys}


@functools.cache
def sentencepiece():
    """Characters past U+3000 fall back to bytes. As in Llama 2, runs of spaces score alike."""
    marked = [text.replace(" ", SPACE) for text in awkward_texts(300)]
    runs = [SPACE * size for size in range(2, 17)]
    pieces = [
        piece
        for piece in _pieces(marked, [1, 2, 3], 2)
        if max(piece) < "\u3000" and piece not in (*runs, *CONTROLS)
    ]
    octets = [f"<0x{byte:02X}>" for byte in range(256)]
    types = [UNKNOWN, *[BYTE] * 256, *[NORMAL] * (len(pieces) + len(runs))]
    keys = _with_specials(["<unk>", *octets, *pieces, *runs], types)
    scores = [-1e9 if token in runs else -float(n) for n, token in enumerate(keys["tokens"])]
    return {"model": "llama", "scores": scores, "unknown_token_id": 0, **keys}


@functools.cache
def gemma_like():
    """SentencePiece's tokens, with listed merges."""
    keys = sentencepiece()
    pairs = [" ".join(token) for token in keys["tokens"] if len(token) == 2]
    merges = ["\n \n", "\n\n \n", *pairs]
    return {**keys, "model": "gpt2", "pre": "gemma4", "merges": merges}


def labelled(name):
    """A vocabulary with this pre-tokenizer, or one of SentencePiece."""
    if name == "sentencepiece":
        return sentencepiece()
    return {**(byte_level() if PRE_TOKENIZERS[name].is_byte_level else gemma_like()), "pre": name}


def summary(encode, ends, adds_bos):
    """What a tokenizer makes of such a vocabulary, in a line."""
    ids = json.dumps([encode(text) for text in awkward_texts(300)])
    return f"ids {zlib.crc32(ids.encode()):08x}, ends {sorted(ends)}, BOS {adds_bos}"


def write_vocabulary(path, keys, others=None, **changes):
    """`keys` go under `tokenizer.ggml`. None leaves one out, and bytes stand for a string."""
    named = {f"tokenizer.ggml.{key}": value for key, value in {**keys, **changes}.items()}
    values = {"general.architecture": "llama", **named, **(others or {})}
    values = {key: value for key, value in values.items() if value is not None}
    records = (_packed(k) + struct.pack("<I", _kind(v)) + _packed(v) for k, v in values.items())
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, 0, len(values)), *records])
    path.write_bytes(header + bytes(-len(header) % 32))
    return path


def _kind(value, is_listed=False):
    whole = 5 if is_listed or (type(value) is int and value < 0) else 4
    return {int: whole, float: 6, bool: 7, str: 8, bytes: 8, list: 9}[type(value)]


def _packed(value):
    if isinstance(value, list):
        head = struct.pack("<IQ", _kind(value[0], True) if value else 8, len(value))
        return b"".join(itertools.chain([head], map(_packed, value)))
    if isinstance(value, str | bytes):
        octets = value.encode() if isinstance(value, str) else value
        return struct.pack("<Q", len(octets)) + octets
    return struct.pack({4: "<I", 5: "<i", 6: "<f", 7: "?"}[_kind(value)], value)
