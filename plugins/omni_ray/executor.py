"""Runs workers as Ray actors: one for each device, in a placement group for each replica. Importing it loads no Ray."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from omni_core import Platform, ReplicaObserver, RunnerSpec, SetupError
from omni_core.sdk import ReplicaHandle, SupervisedExecutor, describe, usable_cores
from omni_ray.actor import INBOX, OUTBOX, RESOURCES_THAT_RAY_ASSIGNS, ActorLocation, WorkerActor, connect
from omni_ray.cluster import connected
from omni_ray.settings import RaySettings

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup

_ACTOR_START_SECONDS = 120  # for an actor's process to start, before it loads anything
_POLL_SECONDS = 0.2
_LONGEST_EXIT_REASON = 300
# What a worker asks of a private Ray, so that, as with the process executor, there may be more workers than cores.
_NOMINAL_CPUS = 0.01
_MOST_THREADS_BESIDE_A_DEVICE = 8  # they cast weights while a model loads, which is limited by the speed of memory

_log = logging.getLogger("omni_core")


class RayExecutor(SupervisedExecutor):
    """Starts each replica on a Ray cluster. The base class watches the replicas, and launches a lost one again."""

    name = "ray"
    is_local = False
    starts_ranks = True

    def __init__(self, spec: RunnerSpec, observer: ReplicaObserver) -> None:
        self._settings = spec.settings.section(RaySettings)
        address = self._settings.ray_address
        platform = spec.platform
        local_devices, reason = platform.status()
        if reason and not address:  # on a cluster, the devices may all be on other nodes
            raise SetupError(f"platform {platform.name!r} is not usable: {reason}")
        if ":" in spec.settings.platform:
            raise SetupError("Ray chooses the devices, so give the platform without an index")

        self._threads_per_worker = _threads_per_worker(spec)
        self._worker_resources = _worker_resources(spec, self._threads_per_worker)
        self._device_lock = threading.Lock()  # replicas are launched side by side
        self._devices_in_use: set[tuple[str, int]] = set()  # each is a node's id and a device index

        with ExitStack() as cleanup:
            local_resources = {platform.resource: len(local_devices)}
            self._ray = cleanup.enter_context(connected(address, self._settings.ray_placement_timeout, local_resources))
            if address and spec.settings.platform == "auto":
                self._check_automatic_choice(platform)
            super().__init__(spec, observer)
            self._disconnect = cleanup.pop_all().close

    def _check_automatic_choice(self, platform: Platform) -> None:
        """Warn that `auto` has seen only this node, and refuse to leave a cluster's accelerators idle for its CPUs."""
        resources = self._ray.cluster_resources()
        accelerators = [f"{resources[name]:g} {name}" for name in RESOURCES_THAT_RAY_ASSIGNS if resources.get(name)]
        if platform.is_host and accelerators:
            raise SetupError(
                f"platform 'auto' chose {platform.name!r}, as it sees only this node, but the Ray cluster has "
                f"{' and '.join(accelerators)}; name the platform, even if you do want {platform.name!r}"
            )
        _log.warning(
            "platform 'auto' chose %r from this node's devices, which may not be the Ray cluster's; name the platform",
            platform.name,
        )

    def close(self) -> None:
        super().close()
        self._disconnect()

    def launch(self, replica: int) -> ReplicaHandle:
        with ExitStack() as cleanup:
            try:
                return self._launch(cleanup)
            except (self._ray.exceptions.RayError, OSError, EOFError) as error:
                raise SetupError(f"a Ray actor did not start: {describe(error)}") from None

    def _launch(self, cleanup: ExitStack) -> ReplicaHandle:
        """Start a replica. All that it takes is noted in `cleanup`, which the handle takes over on success."""
        key = secrets.token_bytes(32)
        num_ranks = self.spec.layout.ranks
        bundle_size = num_ranks if self._has_node_for(num_ranks) else 1
        group = self._reserve_resources(bundle_size, cleanup)
        actors = [self._start_actor(group, each // bundle_size, key, cleanup) for each in range(self.depth * num_ranks)]
        locations: list[ActorLocation] = self._ray.get(
            [actor.location.remote(self.spec.platform.resource) for actor in actors], timeout=_ACTOR_START_SECONDS
        )
        leaders = [location.address for location in locations[::num_ranks]]

        runs = []
        for number, (actor, location) in enumerate(zip(actors, locations, strict=True)):
            stage, rank = divmod(number, num_ranks)
            spec = self.pickled_spec(stage, self._claim_device(location, cleanup), rank)
            threads = self._threads_on(location.node_id)
            if rank > 0:
                runs.append(actor.follow.remote(spec, threads, leaders[stage], rank, num_ranks))
            else:
                next_stage = leaders[stage + 1] if stage + 1 < self.depth else None
                runs.append(actor.run.remote(spec, threads, next_stage, num_ranks))

        first = connect(leaders[0], key, INBOX)
        last = connect(leaders[-1], key, OUTBOX)
        return ReplicaHandle(first, last, stop=cleanup.pop_all().close, exit_reason=partial(self._exit_reason, runs))

    def _has_node_for(self, num_workers: int) -> bool:
        """Whether any one node is large enough for so many workers."""
        needs = self._worker_resources.items()
        nodes = [node["Resources"] for node in self._ray.nodes()]
        return any(all(node.get(name, 0) >= num_workers * count for name, count in needs) for node in nodes)

    def _reserve_resources(self, bundle_size: int, cleanup: ExitStack) -> PlacementGroup:
        """Wait for room for a replica, on one node if possible. So many workers in a row must share a node."""
        bundle = {name: count * bundle_size for name, count in self._worker_resources.items()}
        num_bundles = self.depth * self.spec.layout.ranks // bundle_size
        group = self._ray.util.placement_group([bundle] * num_bundles, strategy="PACK")
        cleanup.callback(self._ray.util.remove_placement_group, group)
        deadline = time.monotonic() + self._settings.ray_placement_timeout
        placement = group.ready()
        while True:
            placed, _ = self._ray.wait([placement], timeout=_POLL_SECONDS)
            if placed:
                return group
            if time.monotonic() > deadline or self.closed.is_set():
                raise self._no_room_error()

    def _no_room_error(self) -> SetupError:
        total = self._ray.cluster_resources()
        free = self._ray.available_resources()
        needs = []
        for name, count in self._worker_resources.items():
            needs.append(f"{count:g} {name} ({free.get(name, 0):g} of {total.get(name, 0):g} free)")
        return SetupError(
            f"the Ray cluster had no room within {self._settings.ray_placement_timeout:g} s "
            f"for {self.spec.layout.num_workers} workers, each of which needs {' and '.join(needs)}"
        )

    def _start_actor(self, group: PlacementGroup, bundle: int, key: bytes, cleanup: ExitStack) -> ActorHandle:
        custom_resources = dict(self._worker_resources)
        cpus = custom_resources.pop("CPU")
        gpus = custom_resources.pop("GPU", 0)
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle)
        actor_class = self._ray.remote(WorkerActor).options(
            num_cpus=cpus, num_gpus=gpus, resources=custom_resources, scheduling_strategy=strategy
        )
        actor = actor_class.remote(key)
        cleanup.callback(self._ray.kill, actor)
        return actor

    def _threads_on(self, node_id: str) -> int:
        """The threads of a worker on a node. On a cluster, one with a device gets that device's share of the CPUs.

        It reserves only one of them, since it needs the others for little but loading.
        """
        platform = self.spec.platform
        if platform.is_host or self._settings.ray_cpus_per_worker or not self._settings.ray_address:
            return self._threads_per_worker
        [resources] = [node["Resources"] for node in self._ray.nodes() if node["NodeID"] == node_id]
        # A node that has just died has no resources. Its actor fails soon after this.
        share = int(resources.get("CPU", 1) / resources.get(platform.resource, 1))
        return min(max(share, 1), _MOST_THREADS_BESIDE_A_DEVICE)

    def _claim_device(self, location: ActorLocation, cleanup: ExitStack) -> int:
        """The device index for a worker. Where Ray does not assign devices, it is the lowest free one on its node."""
        if self.spec.platform.is_host:
            return 0
        if location.device_index is not None:
            return location.device_index
        node_id = location.node_id
        with self._device_lock:
            index = 0
            while (node_id, index) in self._devices_in_use:
                index += 1
            self._devices_in_use.add((node_id, index))
        cleanup.callback(self._devices_in_use.discard, (node_id, index))
        return index

    def _exit_reason(self, runs: list[ObjectRef]) -> str | None:
        """How one of a replica's actors ended, or None if all are running."""
        try:
            ended, _ = self._ray.wait(runs, timeout=0)
            self._ray.get(ended)  # this raises for an actor that died
        except self._ray.exceptions.RayError as error:
            return describe(error)[:_LONGEST_EXIT_REASON]
        if ended:
            return "it stopped reading messages"
        return None


def _threads_per_worker(spec: RunnerSpec) -> int:
    """The user's choice; or else one on a cluster, and an equal share of this machine's cores on a private Ray."""
    settings = spec.settings.section(RaySettings)
    if settings.ray_cpus_per_worker:
        return settings.ray_cpus_per_worker
    if settings.ray_address:
        return 1
    if os.environ.get("OMP_NUM_THREADS"):
        return int(os.environ["OMP_NUM_THREADS"])
    return max(usable_cores() // spec.layout.num_workers, 1)


def _worker_resources(spec: RunnerSpec, threads: int) -> dict[str, float]:
    """What each worker asks of Ray: one of the platform's devices, unless that is the host, and CPUs."""
    resources: dict[str, float] = {}
    if not spec.platform.is_host:
        resources[spec.platform.resource] = 1
    if spec.settings.section(RaySettings).ray_address:
        resources["CPU"] = threads
    else:
        resources["CPU"] = _NOMINAL_CPUS
    return resources
