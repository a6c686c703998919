"""The C header that goes with a library: a note on the model's ports, and then the API."""

from __future__ import annotations

import json

from xdsl.dialects.builtin import ModuleOp

from onnxcc import runtime
from onnxcc.dialects import program


def write_header(module: ModuleOp) -> str:
    lines = ["/* A model compiled by onnxcc."]
    for title, kind in (("Inputs", program.InputOp), ("Outputs", program.OutputOp)):
        ports = [op for op in module.body.block.ops if isinstance(op, kind)]
        lines += [" *", f" * {title}:"]
        for position, op in enumerate(ports):
            assert isinstance(op, program.PortOp)
            dtype, shape = op.type.data
            lines.append(f" *   {position}  {_inert(op.port.data)}  {dtype}{list(shape)}")
    api = (runtime.C_SOURCES / "onnxcc.h").read_text(encoding="ascii")
    return "\n".join([*lines, " */", "", api])


def _inert(name: str) -> str:
    """A name in quotes, with nothing in it that could end a comment or form a trigraph."""
    return json.dumps(name).replace("*", "\\u002a").replace("?", "\\u003f")
