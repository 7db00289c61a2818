"""How each BPE vocabulary splits a text into words, by its name in `tokenizer.ggml.pre`.

A GGUF file holds only that name. Where llama.cpp approximates the maker's rule, the rule here is
llama.cpp's, so that one file gives the same tokens in both programs.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # each cuts the words of the one before, at both ends of every match
    ignores_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # unless the file says otherwise
    is_byte_level: bool = True  # or else tokens are text, as in SentencePiece


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_LEAD}\p{{L}}+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SIGNS_TO_LINE_END, _SIGNS_TO_SLASH = rf"{_SIGNS}[\r\n]*", rf"{_SIGNS}[\r\n/]*"
_SPACES = r"\s+(?!\S)|\s+"
_BLANKS = rf"\s*[\r\n]+|{_SPACES}"

_GPT2 = _either("'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES)
_LLAMA3 = _either(_CONTRACTION, _LETTERS, _THREE_DIGITS, _SIGNS_TO_LINE_END, _BLANKS)
_QWEN2 = _either(_CONTRACTION, _LETTERS, _DIGIT, _SIGNS_TO_LINE_END, _BLANKS)
_QWEN35 = _either(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS
)
_SEED = _either(_CONTRACTION, _LETTERS, _DIGIT, _SIGNS, _BLANKS)
_MINICPM5 = _either(_CONTRACTION, _LETTERS, _DIGITS, _SIGNS_TO_LINE_END, _BLANKS)
_PUNCTUATION, _THREE_ASCII_DIGITS = r"\p{P}$+<=>^~|", "[0-9]{3}"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_LINES = r"[^\n]+|\n+"

# A capital starts a word. To llama.cpp, only the letters of ASCII have a case.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = _either(_CASED_WORD, _DIGIT, _SIGNS_TO_SLASH, _BLANKS)
_GPT4O = _either(f"(?:{_CASED_WORD})(?:{_CONTRACTION})?", _THREE_DIGITS, _SIGNS_TO_SLASH, _BLANKS)

# For Kimi, llama.cpp ignores case, and takes combining marks for signs.
_HAN = (
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
)
_KIMI = _either(
    f"[{_HAN}]+",
    rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?",
    _THREE_DIGITS,
    _SIGNS_TO_LINE_END,
    _BLANKS,
)

_DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# DeepSeek lists the letters that have a case, but for these.
_DEEPSEEK_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}\u0295&&[^{_DEEPSEEK_UNLISTED}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s++\z",  # tried once for each run of spaces, which may be long
    _DEEPSEEK_ASIAN,
    _DIGITS,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    _either(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _BLANKS,
    ),
)

_BY_NAMES = {
    "default": PreTokenizer((f"[{_PUNCTUATION}]+", _GPT2, _DIGITS, _THREE_ASCII_DIGITS)),
    "falcon": PreTokenizer((f"[{_PUNCTUATION}`]+", _GPT2, _THREE_ASCII_DIGITS)),
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling exaone4": PreTokenizer(
        (_GPT2,)
    ),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA3,), ignores_merges=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignores_merges=True),
    "chatglm-bpe dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "seed-coder": PreTokenizer((_SEED,)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _MINICPM5), ignores_merges=True),
    "poro-chat bloom": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignores_merges=True, adds_bos=True),
    "gpt-4o minimax-m2 llama4 kanana2": PreTokenizer((_GPT4O,)),
    "inkling2": PreTokenizer((_GPT4O,), ignores_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "gemma4": PreTokenizer((_LINES,), adds_bos=True, is_byte_level=False),
    "sarvam-moe": PreTokenizer((_LINES,), is_byte_level=False),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
SENTENCEPIECE = PreTokenizer((), adds_bos=True, is_byte_level=False)
