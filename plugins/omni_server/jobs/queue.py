"""Decides which video jobs go to their engines next.

A job's start must be on disk before the job can bring the server down. So a job waits here, where it is not counted
and holds no pictures, until its engine has a place for it.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from omni_core import AsyncOmni, Engine, OmniError
from omni_server.jobs.records import Job

MOST_STARTS = 3  # a job may be what brings the server down
MOST_OUTAGES = 5  # or what leaves the workers unable to start for a while


@dataclass(eq=False)
class OpenJob:
    """A job that has not ended, or whose end has not been written yet."""

    job: Job
    starts: int = 0  # that ended with the server going down
    priority: int = 0
    outages: int = 0  # that began while the engine had it
    is_waiting: bool = False  # for its turn
    in_engine: bool = False
    task: asyncio.Task[None] | None = None  # from its turn until its end is written

    @property
    def runs_alone(self) -> bool:
        """Whether this is its last try. No other job runs beside it then, so none fails for another's fault."""
        return self.starts >= MOST_STARTS - 1 or self.outages >= MOST_OUTAGES - 1


def next_to_start(jobs: Iterable[OpenJob], models: Mapping[str, AsyncOmni]) -> list[OpenJob]:
    """The waiting jobs whose turn has come, by priority and then in order of arrival."""
    jobs = list(jobs)
    under_way = [job for job in jobs if job.task]
    if any(job.runs_alone for job in under_way):
        return []

    waiting = sorted((job for job in jobs if job.is_waiting), key=lambda job: (job.priority, job.job["id"]))
    taken = Counter(job.job["model"] for job in under_way if job.in_engine)
    places = {name: _places(models[name].engine) for name in {job.job["model"] for job in waiting}}
    chosen: list[OpenJob] = []
    for job in waiting:
        model = job.job["model"]
        if taken[model] >= places[model]:
            continue
        if job.runs_alone:  # later jobs do not overtake it, or it might never be alone
            if not under_way and not chosen:
                chosen.append(job)
            break
        chosen.append(job)
        taken[model] += 1
    return chosen


def _places(engine: Engine) -> int:
    """How many jobs the engine can run at once: none while it has no worker, or its queue is full."""
    try:
        engine.check_room()
    except OmniError:
        return 0
    limits = engine.scheduler.limits
    return limits.max_num_seqs * limits.depth * engine.status().replicas_ready
