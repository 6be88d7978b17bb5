"""Decides what runs next, and on which replica. It sees plain data only; the engine does the locking."""

import heapq
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from omni_core.errors import InvalidRequestError, QueueFullError


@dataclass(frozen=True)
class Cost:
    steps: int  # as expected; the runner says when a job is done
    tokens: int = 1  # of its input; each later step takes one
    chunked: bool = False  # whether the input may be spread over several steps
    cache_tokens: int = 0  # set aside for as long as it runs


@dataclass(eq=False)
class Job:
    """One output of one request."""

    ticket: int  # rises with arrival, and is never used again
    request_id: str
    group: int  # the call that it came in
    cost: Cost
    priority: int = 0
    position: int = 0
    span: int = 1  # tokens that its step in flight may take
    replica: int | None = None  # set at its first dispatch
    in_flight: bool = False
    batch_limit: int | None = None  # lowered when a batch that it was in fails
    losses: int = 0  # workers that were lost while it ran. After one it runs alone, so that a second is its own doing.
    carry: Any = None
    can_restart: bool = True  # until part of its output has been sent

    @property
    def pending_tokens(self) -> int:
        return max(self.cost.tokens - self.position, 1)


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int  # jobs in one batch
    max_waiting_queue_length: int | None = None
    replicas: int = 1
    depth: int = 1  # batches in flight on one replica
    max_num_batched_tokens: int | None = None
    cache_tokens: int | None = None  # of one replica


class _Place(NamedTuple):
    """Where a job stands in the queue. The lowest starts first."""

    rank: Any
    turn: int  # a group's first job has the next turn, its second the one after, and so on
    ticket: int


class Scheduler:
    """First come, first served, with calls taking turns. For another order, set `name` and override `rank`.

    The jobs of one call are a group. Waiting groups start one job each in turn, so a long list cannot starve a short
    one. If a long list has taken every place, a new group still starts its first job at once, and they share the batch.
    """

    name = "fcfs"

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._waiting: dict[int, Job] = {}
        self._places: dict[int, _Place] = {}  # by ticket, of the jobs that wait or run
        self._queue: list[_Place] = []  # a heap; the jobs that have stopped waiting are skipped
        self._turn = 0  # of the job that started last
        self._newcomers: dict[int, Job] = {}  # the first job of each group that has started none, by group
        self._waiting_groups: Counter[int] = Counter()
        self._running: list[dict[int, Job]] = [{} for _ in range(limits.replicas)]  # longest unserved first
        self.down: set[int] = set()  # replicas that are being started again

    @property
    def waiting(self) -> list[Job]:
        return list(self._waiting.values())

    @property
    def running(self) -> list[Job]:
        return [job for jobs in self._running for job in jobs.values()]

    def rank(self, job: Job) -> Any:
        """Waiting jobs start lowest first. Among equals, calls take turns in order of arrival."""
        if job.priority:
            raise InvalidRequestError(f"the {self.name!r} scheduler has no priorities; leave priority unset")
        return 0

    def add(self, jobs: Sequence[Job]) -> None:
        """Admit one group, whole or not at all."""
        self.check_room()
        ranked = sorted((self.rank(job), job.ticket, job) for job in jobs)
        for turn, (rank, ticket, job) in enumerate(ranked, self._turn + 1):
            self._enqueue(job, _Place(rank, turn, ticket))
            self._newcomers.setdefault(job.group, job)

    def check_room(self, on_their_way: int = 0) -> None:
        """Groups that are on their way count too, as far as they could not start at once."""
        limits, limit = self.limits, self.limits.max_waiting_queue_length
        places = limits.max_num_seqs * limits.depth * limits.replicas - sum(map(len, self._running))
        if limit is not None and len(self._waiting_groups) + max(on_their_way - places, 0) >= limit:
            raise QueueFullError(f"the queue is full (max_waiting_queue_length={limit}); try again later")

    def restart(self, jobs: Sequence[Job]) -> None:
        """They have lost what they had computed. They wait again in their old places, whatever the queue's limit."""
        for job in jobs:
            place = self._places[job.ticket]
            self.remove(job)
            job.replica, job.position, job.in_flight, job.batch_limit, job.carry = None, 0, False, None, None
            self._enqueue(job, place)

    def _enqueue(self, job: Job, place: _Place) -> None:
        heapq.heappush(self._queue, place)
        self._places[job.ticket] = place
        self._waiting[job.ticket] = job
        self._waiting_groups[job.group] += 1

    def jobs_to_preempt(self) -> list[Job]:
        """The jobs of a long list that must give up their cache for a new call to start. The engine restarts them.

        The youngest go first, as they lose the least work, and each group keeps its oldest job.
        """
        newcomer = self._first_newcomer()
        if newcomer is None or self.limits.cache_tokens is None:
            return []
        choices = []
        for replica in set(range(self.limits.replicas)) - self.down:
            if not self._may_join_long_list(newcomer, replica):
                continue
            shortfall = newcomer.cost.cache_tokens - self._free_cache(replica)
            victims = []
            for job in reversed(self._extra_jobs(replica)):
                if shortfall > 0 and job.can_restart and not job.in_flight:
                    victims.append(job)
                    shortfall -= job.cost.cache_tokens
            if shortfall <= 0:
                choices.append(victims)
        return min(choices, key=len, default=[])

    def schedule(self, free_replicas: Sequence[int]) -> list[Job]:
        """The next batch, all of one replica; empty if there is none."""
        for replica in sorted(
            set(free_replicas) - self.down, key=lambda replica: (len(self._running[replica]), replica)
        ):
            if batch := self._fill(replica):
                return batch
        return []

    def _fill(self, replica: int) -> list[Job]:
        """Start the waiting jobs that fit on a replica, and choose its next batch."""
        limits = self.limits
        running = self._running[replica]
        num_jobs = len(self._waiting) + sum(map(len, self._running))
        places = limits.max_num_seqs * limits.depth
        share = min(ceil(num_jobs / (limits.replicas - len(self.down))), places)
        size = ceil(min(max(share, len(running)), places) / limits.depth)  # leave work for every stage of a pipeline
        budget = limits.max_num_batched_tokens or sys.maxsize

        ready = [job for job in running.values() if not job.in_flight]
        batch, size = _next_batch(ready, size, budget)
        # A new call goes first, or a long list would take back the cache that was just freed for it.
        started = self._start_newcomers(replica, ready, budget)
        if started:
            batch, size = _next_batch([*started, *ready], size, budget)
        self._start_in_order(replica, batch, size, share, budget)

        _share_tokens(batch, budget)
        for job in batch:
            job.in_flight = True
        return batch

    def _start_in_order(self, replica: int, batch: list[Job], size: int, share: int, budget: int) -> None:
        """Add jobs from the head of the queue to the batch. None overtakes another, so a large job cannot starve."""
        running = self._running[replica]
        free_tokens = budget - sum(job.pending_tokens for job in batch)
        free_cache = self._free_cache(replica)
        while self._waiting and len(batch) < size and len(running) < share and free_tokens > 0:
            job = self._first_waiting()
            if running and (job.losses or next(iter(running.values())).losses):
                break
            if running and job.cost.cache_tokens > free_cache:
                break
            if batch and job.cost.tokens > free_tokens and not job.cost.chunked:
                break
            self._turn = max(self._turn, self._places[job.ticket].turn)
            self._start(job, replica)
            batch.append(job)
            free_tokens -= job.cost.tokens
            free_cache -= job.cost.cache_tokens

    def _start_newcomers(self, replica: int, ready: list[Job], budget: int) -> list[Job]:
        """Start the first job of each new group beside a long list, even if that has taken every place."""
        started: list[Job] = []
        # A chunked input can make do with one token of the batch, and any other needs all of its own.
        free_tokens = budget - sum(_fewest_tokens(job) for job in ready)
        while True:
            job = self._first_newcomer()
            if job is None or not self._may_join_long_list(job, replica):
                return started
            if job.cost.cache_tokens > self._free_cache(replica):
                return started
            if not job.cost.chunked and job.cost.tokens > max(free_tokens, 1):
                return started
            self._start(job, replica)
            started.append(job)
            free_tokens -= _fewest_tokens(job)

    def _first_newcomer(self) -> Job | None:
        return next(iter(self._newcomers.values()), None)

    def _may_join_long_list(self, job: Job, replica: int) -> bool:
        """Whether a group with several unfinished jobs runs on the replica, and this job may take one of its places."""
        running = self._running[replica]
        extra = self._extra_jobs(replica)
        has_long_list = bool(extra) or any(other.group in self._waiting_groups for other in running.values())
        num_groups = len(running) - len(extra)
        if not has_long_list or num_groups >= self.limits.max_num_seqs * self.limits.depth:
            return False
        loads = [len(jobs) for index, jobs in enumerate(self._running) if index not in self.down]
        if len(running) > min(loads):
            return False  # it is better off on another replica
        rank = self._places[job.ticket].rank
        rivals = [self._places[other.ticket] for other in (*extra, self._first_waiting())]
        return not any(rival.rank < rank for rival in rivals)

    def _extra_jobs(self, replica: int) -> list[Job]:
        """The running jobs other than the oldest of each group, oldest first."""
        groups = set()
        extra = []
        for _, job in sorted(self._running[replica].items()):
            if job.group in groups:
                extra.append(job)
            groups.add(job.group)
        return extra

    def _free_cache(self, replica: int) -> int:
        used = sum(job.cost.cache_tokens for job in self._running[replica].values())
        return (self.limits.cache_tokens or sys.maxsize) - used

    def _start(self, job: Job, replica: int) -> None:
        self._stop_waiting(job)
        self._newcomers.pop(job.group, None)
        job.replica = replica
        self._running[replica][job.ticket] = job

    def _first_waiting(self) -> Job:
        while self._queue[0].ticket not in self._waiting:
            heapq.heappop(self._queue)
        return self._waiting[self._queue[0].ticket]

    def advance(self, job: Job, position: int) -> None:
        """Its step succeeded."""
        assert job.replica is not None
        job.in_flight, job.position = False, position
        running = self._running[job.replica]
        running[job.ticket] = running.pop(job.ticket)

    def split(self, jobs: Sequence[Job], failed_size: int) -> None:
        """Their batch failed: run the same step again in batches of half the size."""
        for job in jobs:
            job.in_flight, job.batch_limit = False, ceil(failed_size / 2)

    def acquit(self) -> None:
        """A job failed alone, so it was not the batch size that was at fault."""
        for job in self.running:
            job.batch_limit = None

    def remove(self, job: Job) -> None:
        del self._places[job.ticket]
        if job.replica is None:
            self._stop_waiting(job)
        else:
            del self._running[job.replica][job.ticket]

    def _stop_waiting(self, job: Job) -> None:
        del self._waiting[job.ticket]
        if self._newcomers.get(job.group) is job:
            del self._newcomers[job.group]
        self._waiting_groups[job.group] -= 1
        if not self._waiting_groups[job.group]:
            del self._waiting_groups[job.group]
        if len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(self._places[ticket] for ticket in self._waiting)


def _fewest_tokens(job: Job) -> int:
    return 1 if job.cost.chunked else job.pending_tokens


def _next_batch(ready: list[Job], size: int, budget: int) -> tuple[list[Job], int]:
    """Of the running jobs that are ready, those for the next batch, and the size that they allow it to have."""
    if len(ready) > size:
        ready = _one_of_each_group_first(ready)
    batch: list[Job] = []
    for job in ready:
        limit = min(size, job.batch_limit or size)
        if len(batch) < limit:
            batch.append(job)
            size = limit
    return batch[:budget], size


def _one_of_each_group_first(jobs: list[Job]) -> list[Job]:
    """The first job of each group, then the second of each, and so on. Otherwise the order stays."""
    seen: Counter[int] = Counter()
    position = {}
    for job in jobs:
        position[job] = seen[job.group]
        seen[job.group] += 1
    return sorted(jobs, key=position.__getitem__)


def _share_tokens(batch: list[Job], budget: int) -> None:
    """Set each job's span. Each gets a token first, so that a long prompt stalls no reply.

    The rest of the budget goes in equal shares to the groups that are reading prompts, and within a group, in order.
    """
    reading: dict[int, list[Job]] = {}
    for job in batch:
        job.span = _fewest_tokens(job)
        if job.pending_tokens > job.span:
            reading.setdefault(job.group, []).append(job)
    spare = max(budget - sum(job.span for job in batch), 0)
    # The groups that need the least come first, so that the others get what they leave.
    groups = sorted(reading.values(), key=lambda jobs: sum(job.pending_tokens for job in jobs))
    for index, jobs in enumerate(groups):
        allowance = spare // (len(groups) - index)
        for job in jobs:
            more = min(job.pending_tokens - job.span, allowance)
            job.span += more
            allowance -= more
            spare -= more
