"""Groups each engine's nodes into partitions that are as large as they can be without a cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from onnxcc.frontend.ordering import names_read


@dataclass(frozen=True)
class Group:
    provider: str | None
    """The engine's name, or None for a node that onnxcc compiles."""
    nodes: Sequence[onnx.NodeProto]

    @property
    def reads(self) -> set[str]:
        return set().union(*map(names_read, self.nodes))

    @property
    def gives(self) -> list[str]:
        return [name for node in self.nodes for name in node.output if name]


def merged(groups: Sequence[Group], providers: Iterable[str]) -> list[Group]:
    """Merge each provider's groups. Both `groups` and the result are in topological order."""
    for provider in providers:
        groups = _merge(groups, provider)
    return list(groups)


def _merge(groups: Sequence[Group], provider: str) -> list[Group]:
    """Merge the provider's groups by round: the most times that a path to one leaves the provider.

    No path between two groups of one round leaves the provider, so merging them makes no cycle.
    """
    origins: dict[str, tuple[int, bool]] = {}
    others: dict[int, list[Group]] = defaultdict(list)
    own: dict[int, list[onnx.NodeProto]] = defaultdict(list)
    for group in groups:
        is_own = group.provider == provider
        sources = (origins[name] for name in group.reads if name in origins)
        number = max((n + (was_own and not is_own) for n, was_own in sources), default=0)
        origins |= dict.fromkeys(group.gives, (number, is_own))
        if is_own:
            own[number] += group.nodes
        else:
            others[number].append(group)
    ordered = []
    for number in sorted({*own, *others}):
        ordered += others[number]
        ordered += [Group(provider, own[number])] if number in own else []
    return ordered
