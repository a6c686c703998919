"""Listens to the launches that a profiling build reports. See `c/core/profile.c`."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int64, c_void_p
from typing import NamedTuple

from onnxcc.errors import LoadError
from onnxcc.runtime.model import Model

PROFILE_SYMBOL = "onnxcc_profile"
_Observer = ctypes.CFUNCTYPE(None, *[c_int64] * 6)


class Site(NamedTuple):
    """A place in the host program that launches a kernel. Equal layers share the kernel."""

    kernel: str
    nodes: list[str]
    schedule: str = ""
    """Empty in a library that onnxcc 0.1.0 wrote."""
    why: str = ""
    """For a generic schedule: why the kernel has no other."""


class Launch(NamedTuple):
    site: int
    start_ns: int
    end_ns: int
    operations: int
    bytes: int
    parallelism: int
    """How many threads it could keep busy. It means nothing if its site has no schedule."""


class _Profile(ctypes.Structure):
    _fields_ = (("sites", c_char_p), ("observe", ctypes.CFUNCTYPE(None, c_void_p)))


@contextmanager
def observing(model: Model) -> Iterator[tuple[list[Site], list[Launch]]]:
    """The library's sites, and a list that grows with each launch of any model loaded from it."""
    if (profile := model._library.record(_Profile, PROFILE_SYMBOL)) is None:
        raise LoadError("the library is too old for a profile: compile its model again")
    launches: list[Launch] = []
    observer = _Observer(lambda *fields: launches.append(Launch(*fields)))
    profile.observe(observer)
    try:
        yield [Site(*site) for site in json.loads(profile.sites)], launches
    finally:
        profile.observe(None)
