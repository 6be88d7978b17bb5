"""Decides which video jobs go to their engines next.

A job's start must be on disk before the job can bring the server down. So a job waits here, where it is not counted
and holds no pictures, until its engine has a slot for it.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from omni_core import AsyncOmni, Engine, OmniError
from omni_server.jobs.records import VideoJob

MAX_STARTS = 3  # tries that a crash of the server cut off; the job may be what brings the server down
MAX_OUTAGES = 5  # times that no worker could be started while the job ran; the job may be the cause


@dataclass(eq=False)
class OpenVideoJob:
    """A video job that has not ended, or whose end has not been written yet."""

    record: VideoJob
    priority: int = 0
    starts: int = 0  # tries that a crash of the server cut off
    outages: int = 0  # times that the engine lost all its workers while it had the job
    is_waiting: bool = False  # for its turn
    has_slot: bool = False  # in its engine, from its turn until its last step
    is_start_counted: bool = False  # whether the try under way is on disk, which lets the job go to its engine
    task: asyncio.Task[None] | None = None  # from its turn until its end is written

    @property
    def runs_alone(self) -> bool:
        """Whether this is its last try. No other job runs beside it then, so none fails for another's fault."""
        return self.starts >= MAX_STARTS - 1 or self.outages >= MAX_OUTAGES - 1


def next_to_start(jobs: Collection[OpenVideoJob], models: Mapping[str, AsyncOmni]) -> list[OpenVideoJob]:
    """Return the waiting jobs whose turn has come, by priority and then in order of arrival."""
    under_way = [job for job in jobs if job.task]
    if any(job.runs_alone for job in under_way):
        return []

    waiting = [job for job in jobs if job.is_waiting]
    waiting.sort(key=lambda job: (job.priority, job.record.id))
    wanted_models = {job.record.model for job in waiting}
    slots = {model: _count_slots(models[model].engine) for model in wanted_models}
    slots_taken = Counter(job.record.model for job in under_way if job.has_slot)

    chosen: list[OpenVideoJob] = []
    for job in waiting:
        model = job.record.model
        if slots_taken[model] >= slots[model]:
            continue
        if job.runs_alone:  # later jobs do not overtake it, or it might never be alone
            if not under_way and not chosen:
                chosen.append(job)
            break
        chosen.append(job)
        slots_taken[model] += 1
    return chosen


def _count_slots(engine: Engine) -> int:
    """How many jobs the engine can run at once: none while it has no worker, or its queue is full."""
    try:
        engine.check_room()
    except OmniError:
        return 0
    return engine.limits.max_num_seqs * engine.limits.depth * engine.status().replicas_ready
