"""Has LLVM compile its text form. Kernels arrive vectorised, so a few cheap passes do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llvmlite.binding as llvm

from onnxcc.backends.link.symbols import renamed
from onnxcc.backends.llvm.functions import entry_name
from onnxcc.backends.llvm.modules import Source
from onnxcc.backends.targets.processors import GPU, Target


def to_object(source: Source, target: Target, prefix: str | None = None) -> bytes:
    with _prepared(source, target) as (machine, module):
        for value in (*module.functions, *module.global_variables) if prefix else ():
            if value.name.startswith("onnxcc_") or value.name.endswith(entry_name("")):
                value.name = renamed(value.name, prefix)
        return bytes(machine.emit_object(module))


def _to_assembly(source: Source, target: Target) -> str:
    with _prepared(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def to_text(sources: Sequence[Source], target: Target, assembled: bool) -> str:
    """One listing of all `sources`: as LLVM is given them, or as the assembly that it returns."""
    if not assembled:
        return "\n".join(source.text for source in sources)
    return "\n".join(_to_assembly(source, target) for source in sources)


def to_ptx(source: Source) -> str:
    return to_text([source], GPU, assembled=True)


@contextmanager
def _prepared(
    source: Source, target: Target
) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.architecture.baseline,
        # A GPU's module has one version of PTX. A CPU's functions each name their features.
        features="".join(f"+{name}" for name in target.features) if target is GPU else "",
        # Unoptimised, each value would be a local variable of its own, and engines limit those.
        opt=2 if source.is_hot else int(target.architecture.is_virtual),
        reloc="static" if target.architecture.is_virtual else "pic",
        codemodel="small",
    )
    # A context of its own, so that threads can compile at once and nothing outlives the module.
    # It must be closed after the module, which the garbage collector would not see to.
    with llvm.create_context() as context, llvm.parse_assembly(source.text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        if source.is_hot:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
        yield machine, module
