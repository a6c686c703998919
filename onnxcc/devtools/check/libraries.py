"""A library under check. None of its code runs in the process that reports on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnxcc.devtools.check.cases import Values
from onnxcc.devtools.check.files import Reading
from onnxcc.devtools.check.isolation import Crash, isolated
from onnxcc.devtools.check.loading import ports_of, run_library
from onnxcc.devtools.inputs.files import read_inputs
from onnxcc.devtools.inputs.guessing import require_known
from onnxcc.devtools.inputs.subjects import first_that_runs
from onnxcc.options import Options


class Library:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.inputs, self.outputs = isolated(partial(ports_of, path, options), is_alone=True)
        self._crash: Crash | None = None

    def run(self, inputs: Values) -> Values:
        """Raises the `Crash` of any earlier run too, since one may not come again."""
        if self._crash is None:
            try:
                work = partial(run_library, self.path, self.options, inputs)
                return isolated(work, is_alone=True)
            except Crash as crash:
                self._crash = crash
        raise self._crash

    def read(self, sources: Sequence[str]) -> Reading:
        """Read inputs, and make up the others. Those that crash it are the ones to check."""

        def attempt(inputs: Values) -> Iterable[Any]:
            try:
                return self.run(inputs).values()
            except Crash:
                return ()

        require_known(self.inputs, shapes := dict(self.options.shapes))
        given = read_inputs(sources, self.inputs, self.outputs)
        inputs = first_that_runs(self.inputs, given.inputs, shapes, attempt)
        made_up = [name for name in inputs if name not in given.inputs]
        return Reading(inputs, made_up, given.expected)
