"""What compiling finds out about a model. The cache keeps it, so nothing here needs ONNX."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Any

from onnxcc.runtime.description import Description
from onnxcc.system.records import record


@record
class Needs:
    """What a model must be specialised on before it can be compiled."""

    problem: str
    values: list[str] = field(default_factory=list)
    axes: list[tuple[str, int]] = field(default_factory=list)
    ranks: list[str] = field(default_factory=list)
    tensor: str | None = None
    """A tensor of the main graph that follows from those inputs, whose value would do instead."""


@record
class Report:
    description: Description
    external_data: list[str]
    operators: list[str]
    """The names of the operators that the model uses."""
    needs: Needs | None = None
    warnings: list[str] = field(default_factory=list)
    """The compiler's warnings, to be repeated when the library is found in the cache."""

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Report:
        needs = fields["needs"] and Needs(**fields["needs"])
        description = Description(**fields["description"])
        return replace(Report(**fields), description=description, needs=needs)


def without_flags(problem: str) -> str:
    """Drop the advice to give `--shape` or `--bind`, for a command that has neither."""
    return problem.partition("; settle it with ")[0]
