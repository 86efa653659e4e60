"""Runs PTX in NumPy, for one block of 128 threads that all take the same branches.

It knows only the instructions that the draw's kernel uses, and raises on any other. It also raises on an
access that is misaligned or out of bounds, and on one that races with another warp's in shared memory.
"""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

THREADS, WARP = 128, 32
_THREAD = np.arange(THREADS)
_WARP, _LANE = np.divmod(_THREAD, WARP)
_OFFSET_BITS = 40  # An address is a buffer's number and then an offset. Buffer 0 is shared memory.

_TYPES = {"pred": np.bool_, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32} | {
    f"{kind}{bits}": np.dtype(f"{'int' if kind == 's' else 'uint'}{bits}")
    for kind in "sub"
    for bits in (16, 32, 64)
}
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_ARITHMETIC = {
    "mov": np.asarray, "cvta": np.asarray, "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c, "neg": np.negative, "abs": np.abs, "min": np.fmin, "max": np.fmax,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "ex2": np.exp2,
}  # fmt: skip


class Instruction(NamedTuple):
    """`@!predicate opcode operands;`, with the opcode split at its dots."""

    is_negated: bool
    predicate: str
    opcode: list[str]
    operands: list[str]


class Kernel(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]

    @classmethod
    def parse(cls, ptx: str) -> "Kernel":
        kernel = cls([], {})
        for line in re.search(r"\.entry.*?^\{$(.*?)^\}$", ptx, re.S | re.M)[1].splitlines():
            line = line.partition("//")[0].strip()
            if line.endswith(":"):
                kernel.labels[line[:-1]] = len(kernel.instructions)
            elif line and not line.startswith("."):
                sign, predicate, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?([\w.:]+)(.*);", line).groups()
                operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
                kernel.instructions.append(Instruction(bool(sign), predicate, opcode.split("."), operands))
        return kernel


class Block:
    """One block's registers and shared memory, which starts as garbage.

    Args:
        index: The block's place in the grid.
        buffers: The bytes that each of the kernel's parameters points to.
        shared_bytes: The size of its shared memory.
    """

    def __init__(self, index: int, buffers: list[np.ndarray], shared_bytes: int) -> None:
        self._memory = [
            np.random.default_rng(index).integers(256, size=shared_bytes, dtype=np.uint8),
            *buffers,
        ]
        self._registers = {
            "%tid.x": _THREAD.astype(np.uint32),
            "%ctaid.x": np.full(THREADS, index, np.uint32),
            "__dynamic_shmem__0": np.zeros(THREADS, np.uint64),
        }
        # For each warp and each word of shared memory, the barriers before its last read and its last write.
        self._barriers = 0
        self._last_read, self._last_write = np.full((2, THREADS // WARP, shared_bytes // 4), -1)

    def run(self, kernel: Kernel) -> None:
        place = 0
        while True:
            is_negated, predicate, opcode, operands = kernel.instructions[place]
            place += 1
            if predicate:
                (is_set,) = set(self._registers[predicate].tolist())  # The threads must agree.
                if is_set == is_negated:
                    continue
            match opcode[0]:
                case "ret":
                    return
                case "bra":
                    place = kernel.labels[operands[0]]
                case "bar":
                    self._barriers += 1
                case "fence" | "elect":
                    pass
                case "ld" | "ldmatrix":
                    self._load(opcode, *operands)
                case "st":
                    values = self._value(operands[1], opcode[-1]).copy().view(np.uint8).reshape(THREADS, -1)
                    memory, places = self._access(operands[0], values.shape[1], is_write=True)
                    memory[places] = values
                    assert (memory[places] == values).all(), "Threads store different values in one place."
                case _:
                    with np.errstate(all="ignore"):
                        self._registers[operands[0]] = self._compute(opcode, operands[1:])

    def _value(self, operand: str, kind: str) -> np.ndarray:
        if operand in self._registers:
            return self._registers[operand].view(_TYPES[kind])
        if operand.startswith("0f"):
            return np.full(THREADS, int(operand[2:], 16), np.uint32).view(_TYPES[kind])
        # The compiler may copy a register that was never set, where its value does not matter.
        return np.full(THREADS, 0 if operand.startswith("%") else int(operand, 0)).astype(_TYPES[kind])

    def _access(self, address: str, size: int, is_write: bool) -> tuple[np.ndarray, np.ndarray]:
        """A buffer, and the places of each thread's bytes in it."""
        base, _, offset = address[1:-1].partition("+")
        buffers, starts = np.divmod(
            self._registers[base].astype(np.int64) + int(offset or 0), 2**_OFFSET_BITS
        )
        (buffer,) = set(buffers.tolist())
        assert (starts % size == 0).all(), "An access is misaligned."
        assert (starts + size <= len(self._memory[buffer])).all(), "An access is out of bounds."
        places = starts[:, None] + np.arange(size)
        if buffer == 0:
            words, is_other = places[:, ::4] // 4, np.arange(THREADS // WARP)[:, None] != _WARP
            own, theirs = (
                (self._last_write, self._last_read) if is_write else (self._last_read, self._last_write)
            )
            assert not (theirs[:, words] == self._barriers)[is_other].any(), "Two warps race."
            own[_WARP[:, None], words] = self._barriers
        return self._memory[buffer], places

    def _load(self, opcode: list[str], targets: str, address: str) -> None:
        names = re.findall(r"%\w+|\b_\b", targets)
        if opcode[1].startswith("param"):
            buffer = 1 + int(address[:-1].rpartition("_")[2])
            columns = np.full((1, THREADS), buffer << _OFFSET_BITS, np.uint64)
        elif opcode[0] == "ldmatrix":  # Each thread gives the address of one row of an 8 x 8 matrix.
            assert "x4" in opcode and "trans" not in opcode
            memory, places = self._access(address, 16, is_write=False)
            columns = memory[places].view(np.uint32)[
                _WARP * WARP + 8 * np.arange(4)[:, None] + _LANE // 4, _LANE % 4
            ]
        else:
            dtype = np.dtype(_TYPES[opcode[-1]])
            memory, places = self._access(address, len(names) * dtype.itemsize, is_write=False)
            columns = memory[places].view(dtype).T.copy()
        for name, values in zip(names, columns, strict=True):
            self._registers[name] = values.astype(np.int64) if name.startswith("%rd") else values

    def _compute(self, opcode: list[str], operands: list[str]) -> np.ndarray:
        kind = opcode[-1]

        def value(index: int, kind: str = kind) -> np.ndarray:
            return self._value(operands[index], kind)

        match opcode[:-1]:
            case ["cvt", *_, target]:
                return value(0).astype(_TYPES[target])
            case ["selp"]:
                return np.where(value(2, "pred"), value(0), value(1))
            case ["setp", test]:
                result = _COMPARISONS[test[:2]](value(0), value(1))
                return np.where(np.isnan(value(0)) | np.isnan(value(1)), test[2:] == "u", result)
            case ["shl" | "shr" as shift]:
                return (np.left_shift if shift == "shl" else np.right_shift)(
                    value(0), value(1, "u32").astype(_TYPES[kind])
                )
            case ["shf", "l", "wrap"]:
                return ((value(1).astype(np.uint64) << 32 | value(0)) << (value(2) & 31) >> 32).astype(
                    np.uint32
                )
            case ["bfe"] if kind in ("u32", "s32"):
                return value(0) << 32 - value(1) - value(2) >> 32 - value(2)
            case ["shfl", "sync", "bfly" | "idx" as mode]:
                return value(0)[_WARP * WARP + (_LANE ^ value(1) if mode == "bfly" else value(1))]
            case ["redux", "sync", name]:
                return _ARITHMETIC[name].reduce(value(0).reshape(-1, WARP), 1, _TYPES[kind]).repeat(WARP)
            case ["mul" | "mad" as name, "wide"]:
                wide = kind[0] + "64"
                product = value(0).astype(_TYPES[wide]) * value(1)
                return product + value(2, wide) if name == "mad" else product
            case ["min" | "max" as name, "NaN"]:
                return (np.minimum if name == "min" else np.maximum)(value(0), value(1))
            case [name] | [name, "lo" | "rn"] | ["cvta" | "ex2" as name, *_]:
                return _ARITHMETIC[name](*map(value, range(len(operands))))
        raise NotImplementedError(".".join(opcode))
