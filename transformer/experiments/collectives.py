"""Reads from a compiled step what its devices send to each other."""

import collections
import functools
import math
import re
from typing import NamedTuple

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (?P<result>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\(")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALLED = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Traffic(NamedTuple):
    """By kind of collective."""

    instructions: dict[str, int]  # In the program.
    sent_bytes: dict[str, int]  # By each device in a step, on a ring, with every turn of a loop counted.


def read_traffic(program: str, devices: int) -> Traffic:
    """`program` is the compiled HLO."""
    found = _COMPUTATION.findall(program)
    bodies = {name: body.splitlines() for _, name, body in found}

    @functools.cache
    def sent_in(computation: str) -> collections.Counter[str]:
        sent = collections.Counter[str]()
        for line in bodies[computation]:
            if collective := _COLLECTIVE.search(line):
                sent[collective["kind"]] += _sent(collective, _group_size(line) or devices)
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in _CALLED.findall(line):
                sent.update({kind: size * int(turns[1] if turns else 1) for kind, size in sent_in(called).items()})
        return sent

    instructions = collections.Counter(one["kind"] for one in _COLLECTIVE.finditer(program))
    return Traffic(dict(instructions), dict(sent_in(next(name for is_entry, name, _ in found if is_entry))))


def _sent(collective: re.Match[str], group: int) -> int:
    kind = collective["kind"]
    sizes = [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for bits, shape in _ARRAY.findall(collective["result"])
    ]
    # An asynchronous one gives its operand too.
    result = max(sizes) if collective["start"] and kind != "all-reduce" else sum(sizes)
    times = {"all-reduce": 2 * (group - 1), "reduce-scatter": group * (group - 1), "collective-permute": group}
    return result * times.get(kind, group - 1) // group


def _group_size(line: str) -> int | None:
    """XLA writes the groups in one of three ways."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(shaped[1])
    if meshed := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", line):
        sizes = dict(re.findall(r"'?(\w+)'?=(\d+)", meshed[1]))
        axes = re.findall(r"'?(\w+)'?(?::\(\d+\)(\d+))?", meshed[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None
