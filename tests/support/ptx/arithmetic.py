"""The instructions that each thread computes from its own registers."""

import operator

import numpy as np

from tests.support.ptx.numbers import decode, encode, join, split, width_of

_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "popc": np.bitwise_count,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def compute(name, flags, types, operands):
    """The result's bits. A name that is not known here raises `NotImplementedError`."""
    kind = types[-1]
    if name in ("mul", "mad") and {"wide", "hi"} & {*flags}:
        return _multiply_wide(flags, kind, *operands)
    if name in _PLAIN:
        return encode(_PLAIN[name](*(decode(bits, kind) for bits in operands)), kind)
    if name not in _OTHERS:
        raise NotImplementedError(name)
    return _OTHERS[name](flags, types, *operands)


def _multiply_wide(flags, kind, a, b, c=0):
    wide = f"{kind[0]}{2 * width_of(kind)}"
    product = encode(decode(a, kind).astype(np.int64) * decode(b, kind), wide)
    return product + c if "wide" in flags else (product >> width_of(kind)) + c


def _compare(flags, types, a, b, also=None):
    a, b = decode(a, types[0]), decode(b, types[0])
    is_nan = (a != a) | (b != b)
    if flags[0] in ("nan", "num"):
        holds = is_nan == (flags[0] == "nan")
    else:
        holds = np.where(is_nan, flags[0].endswith("u"), getattr(operator, flags[0][:2])(a, b))
    holds = holds.astype(np.uint64)
    return holds if also is None else _PLAIN[flags[1]](holds, also)


def _convert(flags, types, *operands):
    target, source = types
    numbers = [decode(bits, source) for bits in reversed(operands)]
    numbers = np.stack(numbers) if len(numbers) == 2 else numbers[0]
    for flag in flags:
        numbers = _ROUNDINGS[flag](numbers) if flag in _ROUNDINGS else numbers
    if "satfinite" in flags or "sat" in flags:
        numbers = np.clip(numbers, *((0, 1) if "sat" in flags else (-448, 448)))
    bits = encode(numbers, target)
    return extend(bits, target)


def extend(bits, kind):
    """A signed number may land in a register that is wider than its type."""
    return encode(decode(bits, kind), "s64") if kind[0] == "s" else bits


def _shift(function):
    def shift(_, types, a, count):
        wide = decode(a, types[0]).astype(np.int64 if types[0][0] == "s" else np.uint64)
        return encode(function(wide, (count & 0xFFFFFFFF).astype(wide.dtype)), types[0])

    return shift


def _extract(_, types, a, start, length):
    field = (a >> start & (1 << length) - 1).astype(np.int64)
    if types[0][0] == "s":
        field -= (field >> length.astype(np.int64) - 1) << length.astype(np.int64)
    return encode(field, types[0])


def _insert(_, __, field, base, start, length):
    mask = (1 << length) - 1 << start
    return base & ~mask | field << start & mask


def _permute(_, __, a, b, selectors):
    both, picked = join([a, b], 32), []
    for selector in split(selectors, 4, 4):
        byte = both >> (selector & 7) * 8 & 255
        picked.append(np.where(selector & 8, (byte >> 7) * 255, byte))
    return join(picked, 8)


def _dot_bytes(_, types, a, b, total):
    total = decode(total, "s32").astype(np.int64)
    for x, y in zip(split(a, 4, 8), split(b, 4, 8), strict=True):
        total += decode(x, f"{types[0][0]}8").astype(np.int64) * decode(y, f"{types[1][0]}8")
    return encode(total, "s32")


def _dot_halves(flags, types, a, b, total):
    assert "lo" in flags and list(types) == ["u32", "u32"]
    products = (x * y for x, y in zip(split(a, 2, 16), split(b, 2, 8), strict=True))
    return (total + sum(products)) & 0xFFFFFFFF


def _look_up(_, __, a, b, c, table):
    rows = [row for row in range(8) if int(table[0]) >> row & 1]
    terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
    return sum(terms) & 0xFFFFFFFF


def _funnel(flags, _, low, high, count):
    both, count = join([low, high], 32), count & 31 if "wrap" in flags else np.minimum(count, 32)
    return (both << count >> 32 if "l" in flags else both >> count) & 0xFFFFFFFF


_OTHERS = {
    "setp": _compare,
    "selp": lambda _, __, a, b, condition: np.where(condition, a, b),
    "not": lambda _, types, a: a ^ (1 if types[0] == "pred" else (1 << width_of(types[0])) - 1),
    "cvt": _convert,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "shf": _funnel,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "dp4a": _dot_bytes,
    "dp2a": _dot_halves,
    "lop3": _look_up,
}
