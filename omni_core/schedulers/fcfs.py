"""The built-in scheduler: first come, first served, with calls taking turns."""

import heapq
import sys
from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from omni_core.errors import InvalidRequestError, QueueFullError
from omni_core.scheduler import Job, Limits, SchedulerInterface
from omni_core.schedulers.batching import choose_batch, fewest_tokens, share_token_budget
from omni_core.schedulers.cache_use import CacheUse, cache_needed
from omni_core.schedulers.cached_prefixes import CachedPrefixes

_UNLIMITED = sys.maxsize


class _Place(NamedTuple):
    """Where a job stands in the queue. The lowest starts first."""

    rank: Any  # from `Scheduler.rank`
    turn: int  # a group's first job has the next turn, its second the one after, and so on
    ticket: int


class Scheduler(SchedulerInterface):
    """Starts jobs in order of arrival. For another order, subclass it, set `name` and override `rank`.

    The jobs of one call are a group. Waiting groups start one job each in turn, so a long list cannot starve a short
    one. If a long list has filled a replica, a new group still starts its first job at once, and they share batches.

    A job whose cost grows starts as soon as its input fits the KV cache. When the cache fills, the job of the lowest
    priority is suspended. Suspended jobs resume before any job of the queue starts.
    """

    name = "fcfs"

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.down: set[int] = set()  # the replicas that are lost
        self._waiting: dict[int, Job] = {}  # by ticket
        self._running: list[dict[int, Job]] = [{} for _ in range(limits.replicas)]  # least recently served first
        self._caches = [CacheUse(limits.cache_tokens or _UNLIMITED, jobs) for jobs in self._running]
        self._prefixes = [CachedPrefixes(limits.cache_tokens or 0) for _ in self._running]
        self._places: dict[int, _Place] = {}  # by ticket, for the jobs that wait or run
        self._queue: list[_Place] = []  # a heap; the places of jobs that no longer wait are skipped
        self._turn = 0  # of the job that started last
        self._waiting_per_group: Counter[int] = Counter()
        self._new_calls: dict[int, Job] = {}  # by group, the first job of each group that has started none
        self._checked_ranks: WeakKeyDictionary[Job, object] = WeakKeyDictionary()  # so that no job is ranked twice

    def rank(self, job: Job) -> Any:
        """A sort key for a waiting job: the lowest starts first. Among equals, calls take turns in order of arrival.

        This is called once for each job. It may raise `InvalidRequestError` to refuse the job's request.
        """
        if job.priority:
            raise InvalidRequestError(f"the {self.name!r} scheduler has no priorities; leave priority unset")
        return 0

    @property
    def waiting(self) -> list[Job]:
        return list(self._waiting.values())

    @property
    def running(self) -> list[Job]:
        return [job for jobs in self._running for job in jobs.values()]

    # Joining and leaving the queue

    def check(self, job: Job) -> None:
        self._checked_ranks[job] = self.rank(job)

    def check_room(self, on_their_way: int = 0) -> None:
        limit = self.limits.max_waiting_queue_length
        if limit is None:
            return
        free_slots = self.limits.max_running_jobs - self._num_running()
        will_wait = max(on_their_way - free_slots, 0)
        if len(self._waiting_per_group) + will_wait >= limit:
            raise QueueFullError(f"the queue is full (max_waiting_queue_length={limit}); try again later")

    def add(self, jobs: Sequence[Job]) -> None:
        self.check_room()
        ranked = sorted((self._rank_once(job), job.ticket, job) for job in jobs)
        for turn, (rank, ticket, job) in enumerate(ranked, start=self._turn + 1):
            self._enqueue(job, _Place(rank, turn, ticket))
            self._new_calls.setdefault(job.group, job)

    def restart(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            place = self._places[job.ticket]
            self.remove(job)
            job.reset()
            self._enqueue(job, place)
            if job.max_concurrency is not None:
                # It has not had its turn after all. Without this, a new call would wait behind all such jobs.
                self._turn = min(self._turn, place.turn - 1)

    def remove(self, job: Job) -> None:
        del self._places[job.ticket]
        if job.replica is None:
            self._dequeue(job)
        else:
            del self._running[job.replica][job.ticket]
            self._caches[job.replica].forget(job)

    def _rank_once(self, job: Job) -> Any:
        if job in self._checked_ranks:
            return self._checked_ranks.pop(job)
        return self.rank(job)

    def _enqueue(self, job: Job, place: _Place) -> None:
        heapq.heappush(self._queue, place)
        self._places[job.ticket] = place
        self._waiting[job.ticket] = job
        self._waiting_per_group[job.group] += 1

    def _dequeue(self, job: Job) -> None:
        del self._waiting[job.ticket]
        if self._new_calls.get(job.group) is job:
            del self._new_calls[job.group]
        self._waiting_per_group[job.group] -= 1
        if not self._waiting_per_group[job.group]:
            del self._waiting_per_group[job.group]
        if len(self._queue) > 2 * len(self._waiting):  # most of the heap is stale, so rebuild it
            self._queue = sorted(self._places[ticket] for ticket in self._waiting)

    def _head_of_queue(self) -> Job:
        while self._queue[0].ticket not in self._waiting:
            heapq.heappop(self._queue)
        return self._waiting[self._queue[0].ticket]

    # What became of a batch or a replica

    def advance(self, job: Job, position: int) -> None:
        assert job.replica is not None
        job.in_flight = False
        if position < job.position:  # its runner must read all its tokens again
            job.resume_at = job.position + job.span + 1
        job.position = position
        job.likely_cached = 0
        running = self._running[job.replica]
        running[job.ticket] = running.pop(job.ticket)  # it is now the most recently served

    def note_cached(self, job: Job, num_tokens: int) -> None:
        assert job.replica is not None
        self._prefixes[job.replica].add(job.cost, num_tokens)

    def split(self, jobs: Sequence[Job], failed_size: int) -> None:
        for job in jobs:
            job.in_flight = False
            job.batch_limit = ceil(failed_size / 2)

    def cache_full(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            assert job.replica is not None
            job.in_flight = False
            self._caches[job.replica].note_shortage()

    def reset_batch_limits(self) -> None:
        for job in self.running:
            job.batch_limit = None

    def replica_lost(self, replica: int) -> None:
        self.down.add(replica)
        self._prefixes[replica].clear()

    def replica_ready(self, replica: int) -> None:
        self.down.discard(replica)

    # Choosing a batch

    def schedule(self, free_replicas: Sequence[int]) -> list[Job]:
        candidates = set(free_replicas) - self.down
        for replica in sorted(candidates, key=lambda replica: (len(self._running[replica]), replica)):
            batch = self._schedule_on(replica)
            if batch:
                return batch
        return []

    def _schedule_on(self, replica: int) -> list[Job]:
        """Start the waiting jobs that fit on a replica, and choose its next batch."""
        cache = self._caches[replica]
        if cache.has_shortage:  # the job that must make room is still in flight
            return []
        token_budget = self.limits.max_num_batched_tokens or _UNLIMITED
        fair_share = self._fair_share()
        max_batch_size = self._max_batch_size(replica, fair_share)

        # Running jobs come first.
        if cache.suspended:
            first_job = self._first_job_of_new_call(replica)
            cache.resume(self._sorted_by_priority(replica), set_aside=cache_needed(first_job) if first_job else 0)
        ready = [job for job in cache.active_jobs() if not job.in_flight]
        batch, max_batch_size = choose_batch(ready, max_batch_size, token_budget)

        # Then new calls, before the queue, or a long list would take back the cache that was just freed for them.
        started = self._start_new_calls(replica, ready, token_budget)
        if started:
            batch, max_batch_size = choose_batch([*started, *ready], max_batch_size, token_budget)

        # Then the queue, while there is room.
        self._fill_from_queue(replica, batch, max_batch_size, fair_share, token_budget)

        share_token_budget(batch, token_budget)
        for job in batch:
            job.in_flight = True
        return batch

    def _num_running(self) -> int:
        return sum(len(jobs) for jobs in self._running)

    def _slots_per_replica(self) -> int:
        return self.limits.max_num_seqs * self.limits.depth

    def _fair_share(self) -> int:
        """How many jobs each replica should run, so that the replicas that are up have equal loads."""
        num_jobs = len(self._waiting) + self._num_running()
        num_replicas = self.limits.replicas - len(self.down)
        return min(ceil(num_jobs / num_replicas), self._slots_per_replica())

    def _max_batch_size(self, replica: int, fair_share: int) -> int:
        """The replica's jobs are divided among `depth` batches, so that every pipeline stage has work."""
        num_jobs = min(max(fair_share, len(self._running[replica])), self._slots_per_replica())
        return ceil(num_jobs / self.limits.depth)

    def _fill_from_queue(
        self, replica: int, batch: list[Job], max_batch_size: int, fair_share: int, token_budget: int
    ) -> None:
        """Add jobs from the head of the queue to the batch. None overtakes another, so a large job cannot starve."""
        running = self._running[replica]
        if not self._waiting or len(batch) >= max_batch_size or self._caches[replica].suspended:
            return
        free_tokens = token_budget - sum(job.pending_tokens for job in batch)
        free_cache = self._caches[replica].free_tokens()
        max_running = min(fair_share, self._max_concurrency(replica))
        while self._waiting and len(batch) < max_batch_size and free_tokens > 0:
            job = self._head_of_queue()
            max_running = min(max_running, _max_concurrency_of(job))
            if len(running) >= max_running:
                break
            if running and cache_needed(job) > free_cache:
                break
            if batch and job.cost.tokens > free_tokens and not job.cost.chunked:
                break
            self._turn = max(self._turn, self._places[job.ticket].turn)
            self._start(job, replica)
            batch.append(job)
            free_tokens -= job.cost.tokens - job.likely_cached
            free_cache -= cache_needed(job)

    def _start(self, job: Job, replica: int) -> None:
        self._dequeue(job)
        self._new_calls.pop(job.group, None)
        job.replica = replica
        job.likely_cached = self._prefixes[replica].tokens_of(job.cost)
        self._running[replica][job.ticket] = job

    def _max_concurrency(self, replica: int) -> int:
        """How many jobs may run on a replica, going by those that run there now."""
        return min((_max_concurrency_of(job) for job in self._running[replica].values()), default=_UNLIMITED)

    # Letting a new call in beside a long list

    def _start_new_calls(self, replica: int, ready: list[Job], token_budget: int) -> list[Job]:
        """Start the first job of each new group beside a long list, even if that list has taken every slot."""
        started: list[Job] = []
        free_tokens = token_budget - sum(fewest_tokens(job) for job in ready)
        while self._new_calls:
            job = next(iter(self._new_calls.values()))
            if not self._may_join_long_list(job, replica):
                break
            if cache_needed(job) > self._caches[replica].free_tokens():
                break
            if not job.cost.chunked and job.cost.tokens > max(free_tokens, 1):
                break
            self._start(job, replica)
            started.append(job)
            free_tokens -= fewest_tokens(job)
        return started

    def _first_job_of_new_call(self, replica: int) -> Job | None:
        """The first job of the oldest group that has started none, if it may start beside a long list on a replica."""
        first_job = next(iter(self._new_calls.values()), None)
        if first_job and self._may_join_long_list(first_job, replica):
            return first_job
        return None

    def _evictions_for_new_call(self) -> list[Job]:
        """The jobs of a long list that must give up their cache for a new call to start, on the cheapest replica."""
        if not self._new_calls or self.limits.cache_tokens is None:
            return []
        choices = []
        for replica in set(range(self.limits.replicas)) - self.down:
            first_job = self._first_job_of_new_call(replica)
            if first_job is None:
                continue
            cache = self._caches[replica]
            shortfall = cache_needed(first_job) - cache.free_tokens()
            evicted = []
            for job in reversed(self._extra_jobs(replica)):  # the youngest lose the least work
                can_give_up = (job.can_restart or job.cost.grows) and job not in cache.suspended
                if shortfall > 0 and can_give_up and not job.in_flight:
                    evicted.append(job)
                    shortfall -= cache_needed(job)
            if shortfall <= 0:
                choices.append(evicted)
        return min(choices, key=len, default=[])

    def _may_join_long_list(self, job: Job, replica: int) -> bool:
        """Whether a group with several unfinished jobs runs on the replica, and this job may start beside it."""
        running = self._running[replica]
        extra_jobs = self._extra_jobs(replica)
        has_long_list = bool(extra_jobs) or any(other.group in self._waiting_per_group for other in running.values())
        num_groups = len(running) - len(extra_jobs)
        if not has_long_list or num_groups >= self._slots_per_replica():
            return False

        # It must not crowd a job that needs room, whether that one runs or waits at the head of the queue.
        head = self._head_of_queue()
        if len(running) >= min(self._max_concurrency(replica), _max_concurrency_of(head)):
            return False

        loads = [len(jobs) for index, jobs in enumerate(self._running) if index not in self.down]
        if len(running) > min(loads):
            return False  # it is better off on another replica

        rank = self._places[job.ticket].rank
        return not any(self._places[rival.ticket].rank < rank for rival in (*extra_jobs, head))

    def _extra_jobs(self, replica: int) -> list[Job]:
        """The running jobs other than the oldest of each group, oldest first."""
        groups = set()
        extra_jobs = []
        for _, job in sorted(self._running[replica].items()):
            if job.group in groups:
                extra_jobs.append(job)
            groups.add(job.group)
        return extra_jobs

    # Making room in the KV cache

    def jobs_to_preempt(self) -> list[Job]:
        return [job for job in self._evictions_for_new_call() if not job.cost.grows]

    def suspend_jobs(self) -> list[Job]:
        evicted = [job for job in self._evictions_for_new_call() if job.cost.grows]
        for job in evicted:
            self._caches[job.replica or 0].suspend(job)
        for replica, cache in enumerate(self._caches):
            if cache.has_shortage:
                evicted += cache.evict_one(self._sorted_by_priority(replica))
        return evicted

    def _sorted_by_priority(self, replica: int) -> list[Job]:
        """A replica's jobs in the order of their claims to its cache: by rank, each group's oldest first, by age."""
        extra_jobs = set(self._extra_jobs(replica))
        jobs = self._running[replica].values()
        return sorted(jobs, key=lambda job: (self._places[job.ticket].rank, job in extra_jobs, job.ticket))


def _max_concurrency_of(job: Job) -> int:
    """How many jobs may run on one replica with this one, itself included."""
    if job.losses:
        return 1  # it ran when a worker was lost. If that happens again while it is alone, it is the cause.
    return job.max_concurrency or _UNLIMITED
