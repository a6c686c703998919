"""Compiles a model so that its kernels fault on the first byte outside any of their buffers.

The schedules are unchanged. For each launch, every input, output, workspace buffer and weight moves
to a mapping of its exact size, and so does every piece of each thread's scratch.
"""

import os
from pathlib import Path

import pytest

from onnxcc.backends.common.memory import Buffer, Scratch
from onnxcc.backends.link import linker
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.builders.insertion import emit_located
from onnxcc.dialects.builders.kernels import Pointer, Unit
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.host import builder
from onnxcc.lowering.host.services import byte_count
from onnxcc.lowering.partition.copies import origin
from tests.children import Child
from tests.models import compiled
from tests.runtime.programs import STRICT, output_of, tool

ENDS = ("low", "high")


def build_guards(folder):
    source, built = Path(__file__).with_name("guards.c"), folder / "guards.o"
    output_of(tool("cc"), *linker.C_FLAGS, *STRICT, "-c", source, "-o", built)
    return built


def guarded(proto, guards, **options):
    """The loaded model. `guards` is what `build_guards` gave."""
    unit, numbers = Unit(), {}
    link, address, reserve, buffer = (
        linker.link,
        builder._Host.address,
        Scratch._reserve,
        Scratch.buffer,
    )

    def launch_call(self, provider, nest, call):
        places = [
            unit.call(
                "guard_buffer",
                address(self, value),
                byte_count(tensor_type(origin(value))),
                gives=DType.ADDRESS,
            )[0]
            for value in call.buffers
        ]
        unit.call("guard_launch", call.work.scratch_bytes)
        emit_located(call.launch(self.runtime.context, places, maps=(), after=None))
        unit.call("guard_finish")

    def piece(scratch, key, start, size):
        pieces = numbers.setdefault(scratch, {})
        number = pieces.setdefault(key, len(pieces))
        arguments = scratch.base.address, number, start, size
        return unit.call("guard_scratch", *arguments, gives=DType.ADDRESS)[0]

    def take(scratch, dtype, count):
        size = count * dtype.bytes
        return Pointer(piece(scratch, object(), reserve(scratch, size), size), dtype)

    def own_buffer(scratch, value, lanes):
        type_, copies = tensor_type(value), buffer(scratch, value, lanes).copies
        size = type_.size * type_.dtype.bytes * copies
        return Buffer(piece(scratch, value, scratch.buffers[value][0], size), type_, copies)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "Unit", lambda: unit)
        patch.setattr(builder._Host, "launch_call", launch_call)
        patch.setattr(Scratch, "take", take)
        patch.setattr(Scratch, "buffer", own_buffer)
        patch.setattr(linker, "link", lambda objects, *rest: link([*objects, guards], *rest))
        return compiled(proto, threads=2, **options)


def run_guarded(library, feed, end):
    """The outputs, or the signal that ended the run."""

    def run():
        os.environ["GUARDED_END"] = end
        return library.run(feed)

    return Child(run).result()
