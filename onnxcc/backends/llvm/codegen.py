"""Runs LLVM on a module's text. Kernels arrive vectorised, so a few cheap passes do.

As a script, this is a worker process. It imports nothing of onnxcc, so it starts at once.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import llvmlite.binding as llvm


class Job(NamedTuple):
    text: str
    is_hot: bool
    prefix: str | None
    """What goes before the name of each symbol."""
    triple: str
    cpu: str
    features: str
    level: int
    relocation: str
    lists: bool = False
    """Whether the output is a listing of the assembly, and not an object file."""


def to_output(job: Job) -> bytes:
    return to_assembly(job).encode() if job.lists else to_object(job)


def to_object(job: Job) -> bytes:
    with _prepared(job) as (machine, module):
        return bytes(machine.emit_object(module))


def to_assembly(job: Job) -> str:
    with _prepared(job) as (machine, module):
        return str(machine.emit_assembly(module))


@functools.cache
def _machine(triple: str, cpu: str, features: str, level: int, reloc: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=level, reloc=reloc, codemodel="small"
    )


@contextmanager
def _prepared(job: Job) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    machine = _machine(job.triple, job.cpu, job.features, job.level, job.relocation)
    # A context of its own, so that threads can compile at once and nothing outlives the module.
    # It must be closed after the module, which the garbage collector would not see to.
    with llvm.create_context() as context, llvm.parse_assembly(job.text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        for value in (*module.functions, *module.global_variables) if job.prefix else ():
            if not value.name.startswith("llvm."):
                value.name = f"{job.prefix}_{value.name}"
        if job.is_hot:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
        yield machine, module


def _serve() -> None:
    """Answer each list of jobs with a list of objects. The first answer, to none, says "ready"."""
    batch: list[Job] = []
    while True:
        pickle.dump([to_output(job) for job in batch], sys.stdout.buffer)
        sys.stdout.buffer.flush()
        batch = list(map(Job._make, pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    _serve()
