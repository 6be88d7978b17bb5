"""Estimates how full one replica's KV cache is, and keeps the jobs that were suspended to make room in it.

For jobs whose cost grows, only the runner knows the exact use, since they share pages and drop those behind a window.
So the estimate decides only when a job starts. The runner's `CacheFullError` decides when one is suspended.
"""

from collections.abc import Mapping

from omni_core.scheduler import Job

_ROOM_TO_GROW = 32  # tokens, so that a job which has just started is not suspended at once


def cache_needed(job: Job) -> int:
    """The tokens of the cache to count for a job while it runs."""
    if not job.cost.grows:
        return job.cost.cache_tokens
    held = job.cache_tokens
    if held is None:
        held = max(job.cost.tokens, job.resume_at)
    return min(held + _ROOM_TO_GROW, job.cost.cache_tokens)


class CacheUse:
    """The state of one replica's cache."""

    def __init__(self, size: int, running: Mapping[int, Job]) -> None:
        """`running` is the scheduler's own table of the replica's jobs, which it keeps current."""
        self._size = size
        self._running = running
        self.suspended: set[Job] = set()
        self.has_shortage = False  # a step found the cache full, and no room has been made since
        self._is_known_full = False  # whatever the estimate says; it holds until a job ends

    def active_jobs(self) -> list[Job]:
        """The running jobs that are not suspended."""
        return [job for job in self._running.values() if job not in self.suspended]

    def free_tokens(self) -> int:
        return self._size - sum(cache_needed(job) for job in self.active_jobs())

    def note_shortage(self) -> None:
        self.has_shortage = True

    def forget(self, job: Job) -> None:
        """Note that a job has left the replica."""
        if job in self.suspended:
            self.suspended.remove(job)
        else:
            self.has_shortage = False
            self._is_known_full = False

    def evict_one(self, by_priority: list[Job]) -> list[Job]:
        """Suspend the job of the lowest priority, and return it in a list. While it is in flight, the list is empty."""
        active = [job for job in by_priority if job not in self.suspended]
        if len(active) < 2:  # the others gave up their cache while the batch was on its way
            self.has_shortage = False
            return []
        if active[-1].in_flight:
            return []
        self.suspend(active[-1])
        self._is_known_full = True
        return [active[-1]]

    def suspend(self, job: Job) -> None:
        job.resume_at = job.position + job.pending_tokens
        job.position = 0
        job.cache_tokens = None
        self.suspended.add(job)
        self.has_shortage = False

    def resume(self, by_priority: list[Job], set_aside: int) -> None:
        """Let suspended jobs run again, in order, while they fit beside `set_aside` tokens. A lone job always fits."""
        for job in by_priority:
            if job not in self.suspended:
                continue
            is_alone = len(self.suspended) == len(self._running)
            has_room = not self._is_known_full and cache_needed(job) + set_aside <= self.free_tokens()
            if not (is_alone or has_room):
                return
            self.suspended.remove(job)
