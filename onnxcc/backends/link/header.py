"""The C header that goes with a library: a note on the model's ports, and then the API."""

from __future__ import annotations

import json
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link.symbols import renamed_header
from onnxcc.dialects import dims, program

MARK = "/* A model compiled by onnxcc."
"""The first line of a header, which identifies it as onnxcc's."""


def describe_ports(module: ModuleOp) -> str:
    lines = []
    for title, kind in (("Inputs", program.InputOp), ("Outputs", program.OutputOp)):
        lines += [" *", f" * {title}:"]
        for position, parts in enumerate(program.ports_of(module.ops, kind)):
            lines.append(f" *   {position}  {_inert(parts[0].port.data)}  {_type_of(parts)}")
    return "\n".join(lines)


def write_header(
    ports: str,
    prefix: str | None = None,
    needs: Sequence[str] = (),
    generates: bool = False,
    for_swift: bool = False,
) -> str:
    """The header's text. `needs` are the linker flags that the library requires."""
    linking = [" *", f" * Link it with {' '.join(needs)}."] if needs else []
    return "\n".join(
        [MARK, ports, *linking, " */", "", renamed_header(prefix, generates, for_swift)]
    )


def _type_of(parts: Sequence[program.PortOp]) -> str:
    dtype, shape = parts[0].type.data
    text = f"{dtype}{list(map(dims.hinted, shape))}"
    if parts[0].holds is program.Part.UNRANKED:
        text = f"{dtype} of varying rank"
    elif parts[0].holds is program.Part.KEYS:
        text += ", the keys of the next port's maps"
    elif parts[0].holds is program.Part.ELEMENTS:
        rank = parts[0].item_rank
        text = f"sequence of {dtype}" + ("" if rank is None else f" with rank {rank.data}")
    return "optional " * (parts[-1].holds is program.Part.PRESENT) + text


def _inert(name: str) -> str:
    """A name in quotes, with nothing in it that could end a comment or form a trigraph."""
    return json.dumps(name).replace("*", "\\u002a").replace("?", "\\u003f")
