"""Reads the collectives out of a compiled program's text."""

import dataclasses
import math
import re
from collections.abc import Iterator

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|ragged-all-to-all|reduce-scatter"
_INSTRUCTION = re.compile(rf" = (.*?) ({_KINDS})(-start|-done)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(
    r"\b(?:body|calls|to_apply|true_computation|false_computation)=%([\w.-]+)|branch_computations=\{(.*?)\}"
)


@dataclasses.dataclass(frozen=True)
class Collective:
    """One array that a collective gives to each device, and how often in one run of the program."""

    kind: str
    shape: tuple[int, ...]
    bytes: int
    count: int


def computations(hlo: str) -> dict[str, list[str]]:
    """The lines of each computation. The entry's name is "ENTRY"."""
    found = re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    return {"ENTRY" if entry else name: body.splitlines() for entry, name, body in found}


def collectives(hlo: str) -> list[Collective]:
    """`hlo` is `compiled.as_text()`. Loops of unknown length and branches count once."""
    bodies = computations(hlo)

    def visit(name: str, count: int) -> Iterator[Collective]:
        for line in bodies[name]:
            if match := _INSTRUCTION.search(line):
                if match[3] != "-start":
                    for bits, dims in _ARRAY.findall(match[1]):
                        shape = tuple(map(int, filter(None, dims.split(","))))
                        yield Collective(
                            match[2], shape, math.prod(shape) * int(bits or 8) // 8, count
                        )
                continue
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for one, branches in _CALLED.findall(line):
                for called in [one] if one else re.findall(r"%([\w.-]+)", branches):
                    yield from visit(called, count * int(trips[1] if trips else 1))

    return list(visit("ENTRY", 1))


def bytes_by_kind(hlo: str) -> dict[str, int]:
    totals: dict[str, int] = {}
    for collective in collectives(hlo):
        totals[collective.kind] = (
            totals.get(collective.kind, 0) + collective.bytes * collective.count
        )
    return totals
