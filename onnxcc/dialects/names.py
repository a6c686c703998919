"""The names of values in printed IR.

A tensor keeps its ONNX name, with dots for slashes and colons. Further values of that name print as
`%y$1` and `%y$2`, which cannot clash with another tensor's name.
"""

from __future__ import annotations

import re

from xdsl.ir import SSAValue
from xdsl.printer import Printer

LONGEST_NAME = 200
"""Longer names lose their middle. Converters make them by joining the names of fused nodes."""
_GUARD = "$"
"""Appended to a name such as `Relu_output_0`, from which xDSL would otherwise strip the `_0`."""


def name_value(value: SSAValue, text: str) -> None:
    """Let `value` print with a name like `text`, which may hold anything."""
    value.name_hint = hint_for(text)


def hint_for(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.]+", "_", re.sub(r"[/:]+", ".", text)).strip(".")
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
    name = name if re.match("[A-Za-z_]", name) else f"v{name}"
    return name + _GUARD if re.search(r"_\d+$", name) else name


def name_as_printed(value: SSAValue, printed: str) -> None:
    """Give `value` the name with which it was printed as `%printed`."""
    if not printed.isdecimal():
        name_value(value, printed.partition("$")[0])


class NamingPrinter(Printer):
    def print_ssa_value(self, value: SSAValue) -> str:
        if value.name_hint and value not in self._ssa_values:
            name = value.name_hint.removesuffix(_GUARD)
            earlier = self.ssa_names.get(name, 0)
            self.ssa_names[name] = earlier + 1
            self._ssa_values[value] = f"{name}${earlier}" if earlier else name
        return super().print_ssa_value(value)
