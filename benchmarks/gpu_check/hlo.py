"""Reads the text of a program that XLA has compiled for a GPU, and lists the kernels that one call launches."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# The units that multiply. The first two are the tensor cores.
HALF, TF32, FLOAT32 = "half", "tf32", "float32"

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]+\d*)\w*\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_COLLECTIVES = ("all-", "collective-", "reduce-scatter")


class Array(NamedTuple):
    type: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * int(re.sub(r"\D", "", self.type) or 8) // 8


class Instruction(NamedTuple):
    name: str
    arrays: list[Array]  # its result, or the parts of a tuple
    operation: str
    operands: list[str]
    details: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.details)
        return match[1] if match else ""


Computation = dict[str, Instruction]


class Product(NamedTuple):
    """A matrix product or a convolution."""

    flops: float
    unit: str
    source: str  # the name that JAX gave the operation, which holds its `named_scope`s
    filter_side: int = 0  # of a convolution


class Kernel(NamedTuple):
    kind: str  # cuDNN's name for a convolution, or "product", "collective" or "other"
    launches: float
    traffic: int  # the bytes that one launch reads and writes, if it touches each only once
    products: list[Product]


def kernels(text: str, trips: float = 1) -> list[Kernel]:
    """Returns a program's kernels. A loop whose length is not a constant is taken to run `trips` times."""
    program = _Program(text, trips)
    return list(program.launched(program.entry, 1))


class _Program:
    def __init__(self, text: str, trips: float) -> None:
        self.trips = trips
        self.computations: dict[str, Computation] = {}
        current: Computation = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(", line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = current
            elif match := _INSTRUCTION.match(line):
                name, result, operation, operands, details = match.groups()
                arrays = [Array(kind, _numbers(shape)) for kind, shape in _ARRAY.findall(result)]
                current[name] = Instruction(name, arrays, operation, re.findall(r"%([^\s,]+)", operands), details)

    def called(self, instruction: Instruction, role: str = "calls") -> Computation:
        return self.computations[instruction.find(role + r"=\{?%([^\s,}]+)")]

    def launched(self, computation: Computation, times: float) -> Iterator[Kernel]:
        for one in computation.values():
            if one.operation == "while":
                known = one.find(r'"known_trip_count":\{"n":"(\d+)"')
                yield from self.launched(self.called(one, "body"), times * (int(known) if known else self.trips))
            elif one.operation == "conditional":
                yield Kernel("conditional", times, 0, [])
                names = re.findall(r"%([^\s,}]+)", one.details.partition("metadata=")[0])
                branches = [list(self.launched(self.computations[name], times)) for name in names]
                yield from max(branches, key=lambda branch: sum(k.launches * k.traffic for k in branch))
            elif one.operation in ("call", "async-start"):
                yield from self.launched(self.called(one, "(?:calls|to_apply)"), times)
            elif one.operation not in _FREE and not one.operation.endswith("-done"):
                yield self.kernel(one, computation, times)

    def kernel(self, one: Instruction, around: Computation, times: float) -> Kernel:
        products = list(self.products(one, around))
        if one.operation == "fusion":
            traffic = _fused_traffic(self.called(one))
        elif one.operation == "custom-call":  # Its results end with a workspace.
            traffic = one.arrays[0].bytes + sum(around[name].bytes for name in one.operands)
        else:
            traffic = _written(one, around) + sum(_read(around[name], [one], around) for name in one.operands)
        other = "product" if products else "collective" if one.operation.startswith(_COLLECTIVES) else "other"
        return Kernel(one.find(r'custom_call_target="__cudnn\$(conv\w+)"') or other, times, traffic, products)

    def products(self, one: Instruction, around: Computation, on_tensor_cores: bool = True) -> Iterator[Product]:
        if one.operation == "fusion":
            # A product inside an ordinary loop is computed element by element.
            inside, by_library = self.called(one), "kind=kCustom" in one.details
            for part in inside.values():
                yield from self.products(part, inside, by_library)
            return
        target = one.find(r'custom_call_target="([^"]+)"')
        if target.startswith("__cudnn$fmha"):  # Two products, of which a causal mask skips half.
            keys = around[one.operands[1]].arrays[0].shape[1]
            share = 0.5 if one.find(r'"mask_type": ?"(\w+)"') == "CAUSAL" else 1
            yield Product(4 * share * one.arrays[0].size * keys, HALF, one.find(r'op_name="([^"]*)"'))
            return
        is_convolution = one.operation == "convolution" or target.startswith("__cudnn$conv")
        if not (is_convolution or one.operation == "dot" or target.startswith("__cublas")):
            return
        left, right = (around[name].arrays[0] for name in one.operands[:2])
        unit, passes = _unit(one, left) if on_tensor_cores else (FLOAT32, 1)
        source = one.find(r'op_name="([^"]*)"')
        if is_convolution:
            yield _convolution(one, target, left, right)._replace(unit=unit, source=source)
        else:
            summed = _numbers(one.find(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)'))
            yield Product(2 * passes * one.arrays[0].size * math.prod(left.shape[i] for i in summed), unit, source)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _unit(one: Instruction, operand: Array) -> tuple[str, int]:
    """Returns the unit that computes a product, and how many passes of that unit it takes."""
    if algorithm := one.find(r'(?i)algorithm"?[=:]"?(?:alg_)?dot_(\w+)').lower():
        unit = {"f16": HALF, "bf16": HALF, "tf32": TF32}.get(algorithm.partition("_")[0], FLOAT32)
        return unit, int(algorithm.partition("_x")[2] or 1)
    if operand.type in ("f16", "bf16"):
        return HALF, 1
    return FLOAT32 if "highest" in one.find(r'operand_precision"?[=:][{\[]([^}\]]*)').lower() else TF32, 1


def _convolution(one: Instruction, target: str, left: Array, right: Array) -> Product:
    """Every element of the forward convolution's output is a sum over one output channel's filter."""
    result = one.arrays[0]
    roles = {"__cudnn$convBackwardFilter": (right, result), "__cudnn$convBackwardInput": (left, right)}
    output, filters = roles.get(target, (result, right))
    channels = filters.shape[one.find(r"dim_labels=\w+_(\w+)->").index("o")]
    return Product(2 * output.size * filters.size / channels, "", "", max(_numbers(one.find(r"size=([\dx]+)"))))


def _users(one: Instruction, computation: Computation) -> list[Instruction]:
    return [user for user in computation.values() if one.name in user.operands]


def _read(value: Instruction, users: list[Instruction], around: Computation) -> int:
    """Returns the bytes of a value that its users read. A slice reads only its part, and an update in place none."""
    total = 0
    for user in users:
        if user.operation == "bitcast" and (further := _users(user, around)):
            total += _read(user, further, around)
        elif user.operation in _SLICES and user.operands[0] == value.name:
            total += user.bytes
        elif not (user.operation == "dynamic-update-slice" and user.operands[0] == value.name):
            return value.bytes
    return min(total, value.bytes)


def _written(one: Instruction, around: Computation) -> int:
    if one.operation in ("tuple", "bitcast"):
        return sum(_written(around[name], around) for name in one.operands)
    return around[one.operands[1]].bytes if one.operation == "dynamic-update-slice" else one.bytes


def _fused_traffic(fused: Computation) -> int:
    *_, root = fused.values()
    parameters = [one for one in fused.values() if one.operation == "parameter"]
    return _written(root, fused) + sum(_read(one, _users(one, fused), fused) for one in parameters)
