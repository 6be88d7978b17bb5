"""An actor for each device, and a placement group for each replica. Importing this loads no Ray."""

import os
import secrets
import threading
import time
from contextlib import ExitStack
from typing import Any

from omni_core import ReplicaObserver, RunnerSpec, SetupError
from omni_core.sdk import ReplicaHandle, SupervisedExecutor, describe, usable_cores
from omni_ray.actor import INBOX, OUTBOX, Stage, connect
from omni_ray.cluster import connected
from omni_ray.settings import RaySettings

_ACTOR_SECONDS = 120  # for an actor's process to start, before it loads anything


class RayExecutor(SupervisedExecutor):
    name = "ray"
    is_local = False

    def __init__(self, spec: RunnerSpec, observer: ReplicaObserver | None = None) -> None:
        self._settings, platform = spec.settings.section(RaySettings), spec.platform
        address = self._settings.ray_address
        devices, reason = platform.status()
        if reason and not address:
            raise SetupError(f"platform {platform.name!r} is not usable: {reason}")
        if ":" in spec.settings.platform:
            raise SetupError("Ray chooses the devices, so give the platform without an index")
        workers = spec.settings.data_parallel_size * spec.settings.pipeline_parallel_size
        share = int(os.environ.get("OMP_NUM_THREADS") or max(usable_cores() // workers, 1))
        self._cpus = self._settings.ray_cpus_per_worker or (1 if address else share)
        # A private Ray does not ration the cores, as the process executor does not.
        self._bundle = {platform.resource: 1, "CPU": self._cpus if address else 0.01}
        self._taken: set[tuple[str, int]] = set()  # node and device index
        self._choosing, self._connection = threading.Lock(), ExitStack()
        connection = connected(address, self._settings.ray_placement_timeout, {platform.resource: len(devices)})
        self._ray = self._connection.enter_context(connection)
        try:
            super().__init__(spec, observer)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        super().close()
        self._connection.close()

    def launch(self, replica: int) -> ReplicaHandle:
        with ExitStack() as cleanup:
            try:
                return self._launch(cleanup)
            except (self._ray.exceptions.RayError, OSError, EOFError) as error:
                raise SetupError(f"a Ray actor did not start: {describe(error)}") from None

    def _launch(self, cleanup: ExitStack) -> ReplicaHandle:
        ray, key = self._ray, secrets.token_bytes(32)
        group = ray.util.placement_group([self._bundle] * self.depth, strategy="PACK")
        cleanup.callback(ray.util.remove_placement_group, group)  # which also kills its actors
        self._wait_for(group)
        actors = [self._actor(group, stage) for stage in range(self.depth)]
        for actor in actors:
            cleanup.callback(ray.kill, actor)
        addresses, nodes = zip(
            *ray.get([actor.listen.remote(key) for actor in actors], timeout=_ACTOR_SECONDS), strict=True
        )
        runs = [
            actor.run.remote(self.pickled_spec(stage, self._device(node, cleanup)), self._cpus, successor)
            for stage, (actor, node, successor) in enumerate(zip(actors, nodes, [*addresses[1:], None], strict=True))
        ]

        def obituary() -> str | None:
            try:
                return "it left its loop" if ray.get(ray.wait(runs, timeout=0)[0]) else None
            except ray.exceptions.RayError as error:
                return describe(error)[:300]

        first = connect(addresses[0], key, INBOX)
        return ReplicaHandle(first, connect(addresses[-1], key, OUTBOX), cleanup.pop_all().close, obituary)

    def _wait_for(self, group: Any) -> None:
        seconds = self._settings.ray_placement_timeout
        deadline, placed = time.monotonic() + seconds, group.ready()
        while not (ready := self._ray.wait([placed], timeout=0.2)[0]):
            if time.monotonic() > deadline or self.closed.is_set():
                break
        if not ready:
            have, free = self._ray.cluster_resources(), self._ray.available_resources()
            sizes = [
                f"{count:g} {name} ({free.get(name, 0):g} of {have.get(name, 0):g} free)"
                for name, count in self._bundle.items()
            ]
            raise SetupError(
                f"the Ray cluster had no room within {seconds:g} s for {self.replicas * self.depth} workers, "
                f"each of which needs {' and '.join(sizes)}"
            )

    def _actor(self, group: Any, stage: int) -> Any:
        rest = dict(self._bundle)
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, stage)
        needs = {"num_cpus": rest.pop("CPU"), "num_gpus": rest.pop("GPU", 0), "resources": rest}
        return self._ray.remote(Stage).options(**needs, scheduling_strategy=strategy).remote()

    def _device(self, node: str, cleanup: ExitStack) -> int:
        """Ray shows an actor only its own GPU or NPU. Of a third party's devices it keeps only the count."""
        if self.spec.platform.resource in ("CPU", "GPU", "NPU"):
            return 0
        with self._choosing:
            place = next((node, index) for index in range(len(self._taken) + 1) if (node, index) not in self._taken)
            self._taken.add(place)
        cleanup.callback(self._taken.discard, place)
        return place[1]
