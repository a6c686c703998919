"""A plug-in that plants real crashes at each square root. The variable PLANT names the kind."""

import ctypes
import os
import re

from onnxcc.backends.llvm import codegen
from onnxcc.cache.packs import Packs
from onnxcc.devtools.check import runners

SQRT = re.compile(r"^.* = call (<(\d+) x float>) @llvm\.sqrt\.\w+\(\1 (%\w+)\)$", re.MULTILINE)
DECLARATIONS = """
declare void @abort()
declare i32 @pause()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare void @llvm.nvvm.membar.gl()
declare void @llvm.trap()
"""
FAULTS = {
    "segfault": "store volatile i8 0, ptr null",
    "trap": "call void @llvm.trap()",
    "abort": "call void @abort()",
    "hang": "call i32 @pause()",
    "thread": """%handle = alloca i64
        call i32 @pthread_create(ptr %handle, ptr null, ptr null, ptr null)
        %thread = load i64, ptr %handle
        call i32 @pthread_join(i64 %thread, ptr null)""",
    "large": """%is_large = fcmp ogt float %x, 1000.0
        %place = alloca i8
        %target = select i1 %is_large, ptr null, ptr %place
        store volatile i8 0, ptr %target""",
    "llvm": "call void @llvm.nvvm.membar.gl()",  # no CPU's back end can select it
}


def plant(kind, assign=setattr):
    to_object, in_onnxruntime = codegen.to_object, runners.ONNXRUNTIME.run_file

    def with_call(found):
        first = f"%first{found.start()}"
        return (
            f"{first} = extractelement {found[1]} {found[3]}, i32 0\n"
            f"call void @fault(float {first})\n{found[0]}"
        )

    def faulty(job):
        text, count = SQRT.subn(with_call, job.text)
        if count:
            text += DECLARATIONS
            text += f"define internal void @fault(float %x) {{\n{FAULTS[kind]}\nret void\n}}\n"
        return to_object(job._replace(text=text))

    def faulty_peer(path, case):
        if any(node.op_type == "Sqrt" for node in case.nodes):
            ctypes.string_at(0)
        return in_onnxruntime(path, case)

    if kind == "peer":
        assign(runners, "ONNXRUNTIME", runners.Peer("A peer", faulty_peer))
    else:
        assign(codegen, "to_object", faulty)


if __name__.startswith("onnxcc_plugin"):
    Packs._unread, Packs.write = {}, lambda self: None  # a cached kernel would hide the fault
    plant(os.environ["PLANT"])
