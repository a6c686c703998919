"""Places the actors of a pipeline on the cluster's nodes, and replaces those that die."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from onnxcc.distributed.libraries import Shelf, Stored, fetch
from onnxcc.distributed.stages import Stage, Wiring, Worker
from onnxcc.errors import RunError
from onnxcc.runtime.library import Port

ATTEMPTS = 5
"""The tries at one piece of work. An input that kills every worker then fails."""

# A stage reserves no CPU, or a pipeline with more stages than CPUs would wait for ever.
# Ray places such an actor at random, unless its affinity for a node is hard.
_Actor: Any = ray.remote(num_cpus=0)(Worker)


class Workers:
    def __init__(self, recipes: Sequence[Stored], wirings: Sequence[Wiring], threads: int) -> None:
        self.recipes, self.wirings, self.threads = recipes, wirings, threads
        self.shelf = Shelf()
        self.lock = threading.Lock()
        self.actors: dict[int, Any] = {}
        self.stages: dict[int, Stage] = {}
        self.ports: dict[str, Port] = {}
        """The outputs of all stages."""
        self.is_closed = False

    def require_open(self) -> None:
        if self.is_closed:
            raise RunError("the pipeline is closed")

    def working(self) -> list[Any]:
        """An actor for each stage, with its library loaded."""
        with self.lock:
            self.require_open()
            self._fill()
            return [self.actors[index] for index in range(len(self.wirings))]

    def drop_dead(self) -> None:
        with self.lock:
            for index, actor in list(self.actors.items()):
                try:
                    ray.get(actor.cpu.remote())
                except RayError:
                    ray.kill(self.actors.pop(index))

    def close(self) -> None:
        with self.lock:
            for actor in self.actors.values() if ray.is_initialized() else ():
                ray.kill(actor)
            self.is_closed, self.actors, self.recipes, self.shelf = True, {}, (), Shelf()

    def _fill(self) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                if vacant := [i for i in range(len(self.wirings)) if i not in self.actors]:
                    self._start(vacant)
                return
            except RayError as error:
                if not attempts_left:
                    raise RunError(f"the pipeline's workers cannot start: {error}") from error

    def _start(self, vacant: Sequence[int]) -> None:
        """Start actors for the vacant stages. If this fails, they end with their handles."""
        places = self._places(vacant)
        actors = {
            index: _Actor.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(self.wirings[index])
            for index, (node, _) in places.items()
        }
        cpus = fetch([actor.cpu.remote() for actor in actors.values()])
        loads = []
        for (index, actor), cpu in zip(actors.items(), cpus, strict=True):
            library = self.shelf.library(self.recipes[index], cpu)
            loads.append(actor.load.remote(library, self.threads or places[index][1]))
        for index, (stage, ports) in zip(actors, fetch(loads), strict=True):
            self.stages[index] = stage
            self.ports.update((port.name, port) for port in ports)
        self.actors.update(actors)

    def _places(self, vacant: Sequence[int]) -> dict[int, tuple[str, int]]:
        """For each stage, a node with the fewest others, and its share of that node's CPUs."""
        cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        counts = Counter(self.stages[index].node_id for index in self.actors)
        nodes = {}
        for index in vacant:
            nodes[index] = min(cpus, key=lambda node: (not cpus[node], counts[node], -cpus[node]))
            counts[nodes[index]] += 1
        return {i: (node, max(int(cpus[node] // counts[node]), 1)) for i, node in nodes.items()}
