"""A library's machine code, as an object file for each function, so that each is cached alone."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import llvmlite
from xdsl.dialects.func import FuncOp

from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import Source, write_function
from onnxcc.backends.llvm.workers import Workers
from onnxcc.backends.targets.processors import Target
from onnxcc.cache.digests import digest, environment
from onnxcc.cache.packs import Packs
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.lowering.host.outlining import Kernel
from onnxcc.lowering.provider import GridWork, Work


class Member(NamedTuple):
    """An object file that defines one function."""

    symbol: str
    key: str


class ObjectCode:
    def __init__(self, target: Target, prefix: str | None, packs: Packs, workers: Workers) -> None:
        self.target, self.prefix = target, prefix
        self.identity = digest(target, prefix, llvmlite.__version__, environment())
        """All that decides the code, besides the IR."""
        self.members: dict[str, Member] = {}
        """Each function that has been added, by its name in the IR."""
        self._packs, self._workers = packs, workers
        self._submitted: set[str] = set()
        self._unit = Unit()
        self._callees: dict[str, Sequence[str]] = {}

    def add(self, source: Source, lists: bool = False) -> str:
        """Start to compile `source`, unless the cache has it. Gives the key of its object."""
        job = machine.job(source, self.target, self.prefix)._replace(lists=lists)
        if not self.has(key := digest(job, llvmlite.__version__)):
            self._submitted.add(key)
            self._workers.submit(key, job)
        return key

    def add_function(self, function: FuncOp, is_kernel: bool) -> Source:
        name = function.sym_name.data
        symbol, self._callees[name], source = write_function(function, self.target, is_kernel)
        self.members[name] = Member(symbol, self.add(source))
        return source

    def has(self, key: str) -> bool:
        return key in self._submitted or self._packs.get(key) is not None

    def objects(self, keys: Sequence[str]) -> list[bytes]:
        for key, data in self._workers.objects().items():
            self._packs.add(key, data)
        return [self._packs.get(key) for key in keys]

    def define(self, kernel: Kernel, unit: Unit) -> Work | GridWork:
        """As `Kernel.define`, but `unit` gets only a declaration, and LLVM starts on the body."""
        if kernel.provider.identity is None:
            return kernel.define(unit)
        kernel.declare(unit)
        return self._recall(kernel) or self._build(kernel)

    def _key(self, kernel: Kernel) -> str:
        return digest(kernel.identity, kernel.provider.identity, self.identity)

    def _recall(self, kernel: Kernel) -> Work | None:
        if (kept := self._packs.get(self._key(kernel))) is not None:
            work, member, callees = pickle.loads(kept)
            if all(self.has(each.key) for each in (member, *callees)):
                self.members |= {kernel.name: member} | {each.symbol: each for each in callees}
                assert isinstance(work, Work)
                return work
        return None

    def _build(self, kernel: Kernel) -> Work | GridWork:
        work = kernel.define(self._unit)
        for function in self._unit.take_functions():
            self.add_function(function, is_kernel=function.sym_name.data == kernel.name)
        callees = [self.members[name] for name in self._reached(kernel.name)]
        self._packs.add(self._key(kernel), pickle.dumps((work, self.members[kernel.name], callees)))
        return work

    def _reached(self, name: str) -> list[str]:
        """The functions that one calls, directly or not. The runtime's are left out."""
        own = [callee for callee in self._callees[name] if callee in self._callees]
        return [each for callee in own for each in (callee, *self._reached(callee))]
