"""A GGUF vocabulary as a pipeline of the `tokenizers` library, which gives llama.cpp's ids."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from localmla.chat.gguf.pre_tokenizers import SENTENCEPIECE
from localmla.chat.gguf.vocabulary import MAX_MERGES, PREFIX, GgufVocabulary
from localmla.chat.tokenizer import SPACE, merges_within

# Finding the merges takes the square of each token's length. Gemma's add up to under 2**24.
MAX_SQUARED_LENGTHS = 2**27
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")

_Steps = list[pre_tokenizers.PreTokenizer]


def build_pipeline(vocabulary: GgufVocabulary) -> Tokenizer:
    rule, ids = vocabulary.rule, _without_padding(vocabulary)
    tokenizer = Tokenizer(_model(vocabulary, ids))
    splits: _Steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in rule.splits]
    if rule.is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, *_to_bytes(ids)])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        _mark_spaces(tokenizer, splits, vocabulary)
    tokenizer.add_tokens(_added_tokens(vocabulary))
    return tokenizer


def _without_padding(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Converters fill the list with unused tokens, up to the rows of the embedding."""
    ids = vocabulary.ids.copy()
    for number, token in zip(reversed(range(len(ids))), reversed(vocabulary.tokens), strict=True):
        if number not in vocabulary.unused or not token.startswith("[PAD"):
            break
        del ids[token]
    return ids


def _model(vocabulary: GgufVocabulary, ids: dict[str, int]) -> models.BPE:
    rule, merges = vocabulary.rule, _merges(vocabulary, ids)
    # The library finds a missing token faster than Python does, but panics at a merge of more
    # bytes than any token. A character has at most four.
    safe = max(map(len, ids), default=0) // 4
    if all(left + right in ids for left, right in merges if len(left) + len(right) > safe):
        with contextlib.suppress(Exception):  # it raises nothing narrower
            return models.BPE(
                ids, merges, ignore_merges=rule.ignores_merges, byte_fallback=not rule.is_byte_level
            )
    merge = next(" ".join(pair) for pair in merges if not ids.keys() >= {*pair, "".join(pair)})
    raise vocabulary.damaged(f"the merge {merge.strip()!r:.80} needs a token that it lacks")


def _merges(vocabulary: GgufVocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    if vocabulary.rule is SENTENCEPIECE:
        return _merges_by_score(vocabulary, ids, vocabulary.numbers("scores", 0.0))
    # Of two equal merges llama.cpp keeps the first, and the library the last.
    lines = dict.fromkeys(vocabulary.strings("merges", MAX_MERGES))
    if not lines:  # as in tiktoken, where a token's id is its rank
        return _merges_by_score(vocabulary, ids, range(0, -len(ids), -1))
    return [line.partition(" ")[::2] for line in lines]


def _merges_by_score(
    vocabulary: GgufVocabulary, ids: Mapping[str, int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that spell the best token, the leftmost among equals.

    Ranks cannot say "leftmost". But equals are runs, as of spaces, and the part of a run that has
    been joined is its left, so the longer left part goes first.
    """
    if sum(len(token) ** 2 for token in ids) > MAX_SQUARED_LENGTHS:
        raise vocabulary.damaged("its tokens are far too long")
    if any(map(math.isnan, scores)):
        raise vocabulary.damaged("a score is not a number")
    merges = list(itertools.islice(merges_within(ids), MAX_MERGES + 1))
    if len(merges) > MAX_MERGES:
        raise vocabulary.damaged(f"it has over {MAX_MERGES:,} merges")
    return sorted(merges, key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0])))


def _to_bytes(ids: Mapping[str, int]) -> _Steps:
    steps: _Steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    # A byte without a token is dropped. The library would then merge its neighbours.
    if missing := sorted(each for each in pre_tokenizers.ByteLevel.alphabet() if each not in ids):
        letters = "".join(f"\\u{ord(letter):04x}" for letter in missing)
        steps.append(pre_tokenizers.Split(Regex(f"[{letters}]"), "removed"))
    return steps


def _mark_spaces(tokenizer: Tokenizer, splits: _Steps, vocabulary: GgufVocabulary) -> None:
    metadata = vocabulary.metadata
    marking: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    unmarking = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.rule is SENTENCEPIECE:
        if has_prefix := metadata.flag(PREFIX + "add_space_prefix", True):
            marking.append(normalizers.Prepend(SPACE))  # also after each token matched whole
    elif has_prefix := metadata.text(PREFIX + "metaspace.prepend_scheme", "") == "first":
        splits = [pre_tokenizers.Metaspace(prepend_scheme="first", split=False), *splits]
    if has_prefix:
        unmarking.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(marking)
    tokenizer.decoder = decoders.Sequence(unmarking)
    if splits:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)


def _added_tokens(vocabulary: GgufVocabulary) -> list[AddedToken]:
    # Phi-3's tokens swallow the space after them. No key says so: llama.cpp goes by the name.
    name = str(vocabulary.metadata.values.get("general.name")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    texts = ((vocabulary.tokens[n], is_control) for n, is_control in vocabulary.whole.items())
    return [
        AddedToken(
            text,
            special=is_control,
            normalized=False,
            rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACE,
        )
        for text, is_control in texts
    ]
