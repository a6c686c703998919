"""Words the error for a run in which axes of one name differ where they must not."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims, program
from onnxcc.dialects.dims import Dim, Symbol, by_hint
from onnxcc.lowering.host.services import verbatim


def place_of(op: program.InputOp, axis: int) -> str:
    return f"axis {axis} of input '{verbatim(op.port.data)}'"


class InputAxes:
    def __init__(self) -> None:
        self.names: dict[Symbol, str] = {}
        self.places: dict[Symbol, str] = {}
        self.sources: dict[Symbol, set[Symbol]] = {}
        """For a symbol that follows from the inputs' sizes, the inputs' axes of its name."""

    def add(self, symbol: Symbol, op: program.InputOp, axis: int) -> None:
        self.names[symbol], self.places[symbol] = verbatim(op.axes.data[axis]), place_of(op, axis)
        self.sources[symbol] = {symbol}

    def define(self, op: program.BindOp) -> None:
        if op.size is not None:
            sources = self._sources_of(op.size.data)
            self.sources[op.bound] = {each for each in sources if each.hint == op.bound.hint}

    def _sources_of(self, size: Dim) -> set[Symbol]:
        return {each for symbol in dims.symbols(size) for each in self.sources.get(symbol, ())}

    def compared_in(self, condition: Dim) -> list[Symbol]:
        """The inputs' axes of one name that `condition` depends on. Of many, the likeliest."""
        families = by_hint(self._sources_of(condition))
        return [axis for first, *rest in families if rest for axis in (first, *rest[-2:])]

    def mismatch(self, axes: Sequence[Symbol], *other_places: str) -> str:
        """A message with a `{}` for the size of each axis, and of each other place."""
        sentences = []
        for family in by_hint(axes):
            places = [*(self.places[axis] for axis in family), *other_places]
            link = " but " if len(places) == len(axes) + len(other_places) == 2 else ", "
            sizes = link.join(f"{{}} on {place}" for place in places)
            sentences.append(f"'{self.names[family[0]]}' is {sizes}")
        return "; ".join(sentences)
