"""Finds the node at which the other runtime crashes."""

from __future__ import annotations

import bisect
import contextlib

import numpy as np

from onnxcc.devtools.check.cases import Case, results
from onnxcc.devtools.check.runners import Peer, PeerCrash, PeerError
from onnxcc.frontend.ordering import names_read


def reduce_peer_crash(case: Case, peer: Peer) -> Case | None:
    """The first node that crashes the peer: alone, if that is enough. None if no part does."""

    def crashes(part: Case) -> bool:
        try:
            peer.run(part)
        except PeerError as error:
            return isinstance(error, PeerCrash)
        return False

    def up_to(last: int) -> Case:
        return case.cut(results(case.nodes[: last + 1]))

    first = bisect.bisect_left(range(len(case.nodes)), True, key=lambda last: crashes(up_to(last)))
    if first == len(case.nodes):
        return None
    node, computed = case.nodes[first], set(results(case.steps))
    with contextlib.suppress(PeerError):
        values = peer.run(case.cut(sorted(computed.intersection(names_read(node)))))
        given = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
        if crashes(alone := case.cut(results([node]), given)):
            return alone
    return up_to(first)
