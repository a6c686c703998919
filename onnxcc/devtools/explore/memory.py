"""The memory that a run's intermediate tensors take at each step, and its peak."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import Any

from onnxcc.devtools.explore.contents import Contents
from onnxcc.devtools.explore.sizes import Sizes
from onnxcc.devtools.explore.steps import Life, Outline
from onnxcc.dialects.base import node_of
from onnxcc.dialects.module import block_of


def memory_use(outline: Outline, contents: Contents, sizes: Sizes) -> list[dict[str, Any]]:
    """A record for each device that holds a buffer."""
    buffers: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for life in outline.lives.values():
        if buffer := _buffer(life, outline, contents, sizes):
            buffers[life.device].append(buffer)
    return [{"device": name, **_use(held, outline, sizes)} for name, held in buffers.items()]


def _buffer(
    life: Life, outline: Outline, contents: Contents, sizes: Sizes
) -> dict[str, Any] | None:
    """None if it took no memory in this run."""
    values = [value for value in life.values if sizes.is_reached(block_of(value))]
    largest = max(values, key=sizes.bytes_of, default=None)
    if largest is None or not sizes.bytes_of(largest) or life.first < 0:
        return None
    held = list(filter(None, map(contents.of, values)))
    tensors = list(dict.fromkeys(name for content in held for name in content.tensors))
    if life.is_spare:
        tensors, purpose = [], f"the next value of {' '.join(tensors) or 'the state'} in a loop"
    elif tensors:
        purpose = ""
    elif held:
        purpose = held[0].purpose
    else:
        purpose = f"the partial results of {node_of(outline.steps[life.first].op) or 'a kernel'}"
    return {
        "tensors": tensors,
        "purpose": purpose,
        "type": sizes.type_of(largest),
        "bytes": sizes.bytes_of(largest),
        "exact": sizes.is_exact(largest),
        "slot": life.slot,
        "first": life.first,
        "last": life.last,
    }


def _use(buffers: list[dict[str, Any]], outline: Outline, sizes: Sizes) -> dict[str, Any]:
    changes = [0] * (len(outline.steps) + 1)
    slots: dict[int, int] = defaultdict(int)
    for buffer in buffers:
        changes[buffer["first"]] += buffer["bytes"]
        changes[buffer["last"] + 1] -= buffer["bytes"]
        slots[buffer["slot"]] = max(slots[buffer["slot"]], buffer["bytes"])
    alive = list(accumulate(changes[:-1]))
    taken = (n for n, step in enumerate(outline.steps) if sizes.is_reached(step.op.parent))
    return {
        "buffers": buffers,
        "alive": alive,
        "peak": max(taken, key=lambda n: (alive[n], outline.steps[n].kind == "kernel")),
        "slots": list(slots.values()),
    }
