"""Steps all threads of a launch through a kernel. Global memory is this process's own."""

import ctypes
import functools
import math
import re
from typing import NamedTuple

import numpy as np

from tests.support.ptx import warps
from tests.support.ptx.arithmetic import compute, extend
from tests.support.ptx.numbers import TYPES, join, split, width_of

_FIRST_PAGE = 4096
_MEMORY = np.frombuffer((ctypes.c_uint8 * 2**48).from_address(_FIRST_PAGE), np.uint8)
_IGNORED = re.compile(
    r"bar\.|createpolicy|griddepcontrol|fence|membar|cp\.async\.(bulk\.prefetch|commit|wait)"
)
_CODEBOOK = re.compile(r"\.global [^;]*\.b32 (\w+)\[\] = \{(.*?)\};( mov[^,]*,) \1")
_ENDED = 2**31


class Instruction(NamedTuple):
    guard: str | None
    name: str
    flags: list[str]
    types: list[str]
    operands: list[str]


@functools.cache
def parse(ptx):
    """The instructions, and each label's place among them."""
    body = ptx[ptx.index(".reqntid") :].split(".section")[0].split("{", 1)[1]
    body = re.sub(r"//.*|\.(loc|file)\s.*", "", body)
    body = _CODEBOOK.sub(lambda found: f"{found[3]}{_words(found[2]).ctypes.data}", body)
    instructions, labels = [], {}
    for statement in body.split(";"):
        labels |= dict.fromkeys(re.findall(r"(\$L\w+):", statement), len(instructions))
        statement = re.sub(r"\$L\w+:", "", statement).lstrip("{} \t\n")
        if not statement or statement.startswith(".") or _IGNORED.search(statement):
            continue
        guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", statement, re.S).groups()
        name, *parts = opcode.split(".")
        types, flags = [p for p in parts if p in TYPES], [p for p in parts if p not in TYPES]
        operands = re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest))
        instructions.append(Instruction(guard, name, flags, types, operands))
    return instructions, labels


@functools.cache
def _words(listed):
    """The cache keeps them at their address."""
    return np.array(listed.split(","), np.int64).astype(np.uint32)


class Machine:
    def __init__(self, grid, threads, shared_bytes, parameters):
        grid = (*grid, 1, 1)[:3]
        self._programs, numbers = np.divmod(np.arange(math.prod(grid) * threads), threads)
        self._shared = np.full((math.prod(grid), shared_bytes + 16), 0xFF, np.uint8)
        self._parameters = np.array(parameters, np.uint64)
        self._active = np.ones(len(numbers), bool)
        places = np.unravel_index(self._programs, grid, order="F")
        special = {"%tid.x": numbers, "%laneid": numbers % 32, "global_smem": 0 * numbers}
        for axis, size, place in zip("xyz", grid, places, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": 0 * place + size}
        self._registers = {name: values.astype(np.uint64) for name, values in special.items()}

    def run(self, ptx):
        """The threads that are furthest behind go first, so that branches meet again."""
        instructions, labels = parse(ptx)
        resumes, at = np.zeros(len(self._active), np.int64), 0
        with np.errstate(all="ignore"):
            while at < len(instructions):
                instruction, self._active = instructions[at], resumes <= at
                if instruction.guard:
                    self._active &= self._read(instruction.guard) != 0
                if instruction.name in ("bra", "ret"):
                    resumes = np.maximum(resumes, at + 1)
                    is_return = instruction.name == "ret"
                    resumes[self._active] = _ENDED if is_return else labels[instruction.operands[0]]
                    at = int(resumes.min())
                else:
                    getattr(self, f"_run_{instruction.name}", self._compute)(*instruction[1:])
                    at += 1

    def _read(self, operand):
        if operand in self._registers:
            return self._registers[operand]
        if operand.startswith("!"):
            return self._read(operand[1:]) ^ 1
        if operand.startswith("global_smem+"):
            return self._read(operand.split("+")[1])
        number = 0  # of a register that was never written
        if parameter := re.search(r"_param_(\d+)", operand):  # its address here is its number
            number = int(parameter[1])
        elif re.match(r"0[fd]", operand, re.I):
            number = int(operand[2:], 16)
        elif re.match(r"-?\d", operand):
            number = int(operand.rstrip("U"), 0) % 2**64
        return np.full(len(self._active), number, np.uint64)

    def _write(self, register, bits):
        self._registers[register] = np.where(self._active, bits, self._read(register))

    def _read_all(self, operand):
        return [self._read(name) for name in _names(operand)]

    def _write_all(self, operand, values):
        for name, bits in zip(_names(operand), values, strict=True):
            self._write(name, bits)

    def _address(self, operand, flags):
        total = sum(map(self._read, operand.strip("[]").split("+")))
        return (total & 0xFFFFFFFF if _is_shared(flags) else total).astype(np.int64)

    def _cells(self, flags, addresses, nbytes, active):
        """A memory, and the index of these threads' bytes in it."""
        assert not (addresses[active] % nbytes).any(), "a misaligned access"
        places = addresses[active, None] + np.arange(nbytes)
        if _is_shared(flags):
            return self._shared, (self._programs[active, None], places)
        return _MEMORY, places - _FIRST_PAGE

    def _load(self, flags, addresses, nbytes, count=1, active=None):
        active = self._active if active is None else active
        memory, index = self._cells(flags, addresses, count * nbytes, active)
        values = np.zeros((len(active), count), np.uint64)
        values[active] = memory[index].view(f"u{nbytes}")
        return list(values.T)

    def _store(self, flags, addresses, nbytes, values, active=None):
        active = self._active if active is None else active
        memory, index = self._cells(flags, addresses, len(values) * nbytes, active)
        memory[index] = np.stack(values, 1)[active].astype(f"u{nbytes}").view(np.uint8)

    def _compute(self, name, flags, types, operands):
        self._write(operands[0], compute(name, flags, types, [*map(self._read, operands[1:])]))

    def _run_mov(self, _, __, types, operands):
        width, sources = width_of(types[0]), self._read_all(operands[1])
        count, bits = len(_names(operands[0])), join(sources, width // len(sources))
        bits = bits & 1 if types[0] == "pred" else bits
        self._write_all(operands[0], split(bits, count, width // count))

    def _run_ld(self, _, flags, types, operands):
        if any(flag.startswith("param") for flag in flags):
            values = [self._parameters[self._address(operands[1], flags)]]
        else:
            nbytes, count = width_of(types[0]) // 8, len(_names(operands[0]))
            values = self._load(flags, self._address(operands[1], flags), nbytes, count)
        self._write_all(operands[0], [extend(bits, types[0]) for bits in values])

    def _run_st(self, _, flags, types, operands):
        nbytes = width_of(types[0]) // 8
        self._store(flags, self._address(operands[0], flags), nbytes, self._read_all(operands[1]))

    def _run_cp(self, _, __, ___, operands):
        """`cp.async`, which fills what it does not read with zeros."""
        words, reads = int(operands[2], 0) // 4, self._active & (self._read(operands[-1]) != 0)
        values = self._load((), self._address(operands[1], ()), 4, words, reads)
        self._store(["shared"], self._address(operands[0], ["shared"]), 4, values)

    def _run_atom(self, _, flags, types, operands):
        """Threads that name one address take turns."""
        [operation] = {"add", "max", "min", "or", "and"} & {*flags}
        nbytes = width_of(types[0]) // 8
        addresses, terms = self._address(operands[1], flags), self._read_all(operands[2])
        left, found = self._active.copy(), [0 * term for term in terms]
        while left.any():
            turn = np.zeros_like(left)
            turn[np.flatnonzero(left)[np.unique(addresses[left], return_index=True)[1]]] = True
            old = self._load(flags, addresses, nbytes, len(terms), turn)
            pairs = zip(old, terms, strict=True)
            new = [compute(operation, (), types, pair) for pair in pairs]
            self._store(flags, addresses, nbytes, new, turn)
            found, left = np.add(found, old), left & ~turn
        self._write_all(operands[0], found)

    def _run_red(self, name, flags, types, operands):
        unused = ",".join("_" for _ in _names(operands[1]))
        self._run_atom(name, flags, types, [unused, *operands])

    def _run_shfl(self, _, flags, __, operands):
        self._write(operands[0], warps.shuffle(flags[1], *map(self._read, operands[1:3])))

    def _run_redux(self, _, flags, types, operands):
        self._write(operands[0], warps.reduce(flags[1], types[0], self._read(operands[1])))

    def _run_ldmatrix(self, _, flags, __, operands):
        addresses = self._address(operands[1], flags)
        for number, register in enumerate(_names(operands[0])):
            places = warps.matrix_places(addresses, number, "trans" in flags)
            self._write(register, join([self._load(flags, at, 2)[0] for at in places], 16))

    def _run_stmatrix(self, _, flags, __, operands):
        addresses = self._address(operands[0], flags)
        for number, bits in enumerate(self._read_all(operands[1])):
            places = warps.matrix_places(addresses, number, "trans" in flags)
            for at, half in zip(places, split(bits, 2, 16), strict=True):
                self._store(flags, at, 2, [half])

    def _run_mma(self, _, __, types, operands):
        self._write_all(operands[0], warps.multiply(types, *map(self._read_all, operands[1:])))


def _names(operand):
    return operand.strip("{}").split(",")


def _is_shared(flags):
    return any(flag.startswith("shared") for flag in flags)
