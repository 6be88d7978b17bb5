"""A scheduler decides which jobs run next, and on which replica.

It sees only plain data: no tensors and no threads. The engine calls it under a lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cost:
    """What one output of a request is expected to take. The preparer states it."""

    steps: int  # an estimate; the runner says when a job is done
    tokens: int = 1  # in the input; each later step takes one
    chunked: bool = False  # whether the input may be spread over several steps
    cache_tokens: int = 0  # of the KV cache, set aside for as long as the job runs
    # Whether the job takes the cache only as it reaches each token, and its runner can suspend it. A scheduler may then
    # start more jobs than `cache_tokens` allows, and suspend some when a step reports `CacheFullError`.
    grows: bool = False
    # If its runner can skip tokens that another job has read: a hash of the input up to the end of each whole block.
    prefix_keys: tuple[int, ...] = field(default=(), repr=False)
    tokens_per_key: int = 1


@dataclass(eq=False)
class Job:
    """One output of one request, as the scheduler sees it."""

    ticket: int  # the job's number, which rises with arrival and is never used again
    request_id: str
    group: int  # shared by the jobs of one call
    cost: Cost
    priority: int = 0
    position: int = 0  # where its next step begins: a count of steps, or of tokens for a text model
    span: int = 1  # how many tokens its scheduled step may take
    replica: int | None = None  # where it runs; None while it waits
    in_flight: bool = False  # whether it is in a batch that has not come back
    batch_limit: int | None = None  # the largest batch that it may join; lowered when its batch fails
    losses: int = 0  # how many workers were lost while it ran
    carry: object = None  # the runner's state from the last step, which goes back to it with the next
    can_restart: bool = True  # false once part of its output has been sent to the caller
    max_concurrency: int | None = None  # how many jobs may run on its replica, itself included; the runner sets it
    cache_tokens: int | None = None  # the share of the KV cache that its runner last reported, if its cost grows
    resume_at: int = 0  # after it was suspended: how many tokens it must prefill before it decodes again
    likely_cached: int = 0  # until its first step is over: the tokens that it is expected to skip

    @property
    def pending_tokens(self) -> int:
        """The tokens that are left of its prefill, or 1 once it decodes."""
        return max(self.cost.tokens - self.position - self.likely_cached, self.resume_at - self.position, 1)

    def reset(self) -> None:
        """Forget the job's progress, so that it starts from its seed again."""
        self.replica = None
        self.position = 0
        self.in_flight = False
        self.batch_limit = None
        self.carry = None
        self.cache_tokens = None
        self.resume_at = 0
        self.likely_cached = 0


@dataclass(frozen=True)
class Limits:
    """What the settings, the runner and the executor allow."""

    max_num_seqs: int  # jobs in one batch
    max_waiting_queue_length: int | None = None  # calls that have a waiting job
    replicas: int = 1
    depth: int = 1  # batches in flight on one replica, which is the number of its pipeline stages
    max_num_batched_tokens: int | None = None  # tokens in one batch
    cache_tokens: int | None = None  # the size of one replica's KV cache

    @property
    def max_running_jobs(self) -> int:
        """How many jobs fill every batch of every replica."""
        return self.max_num_seqs * self.depth * self.replicas


class SchedulerInterface(ABC):
    """All that the engine asks of a scheduler. To change only the order of the queue, subclass `Scheduler` instead.

    A job is waiting from `add` until `schedule` first returns it. It is then running until `remove` or `restart`.
    """

    name: str  # the value of the `scheduler` setting that selects it

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @property
    @abstractmethod
    def waiting(self) -> list[Job]:
        """The jobs that have not started."""

    @property
    @abstractmethod
    def running(self) -> list[Job]:
        """The jobs that have started, on all replicas."""

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise `InvalidRequestError` to refuse one request of a call. It gets the request's first job before `add`."""

    @abstractmethod
    def check_room(self, on_their_way: int = 0) -> None:
        """Raise `QueueFullError` if one more call would exceed the queue limit. Nothing else decides that.

        `on_their_way` is the number of calls that are still being prepared, and will be added first.
        """

    @abstractmethod
    def add(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs of one call. If there is no room, raise as `check_room` does, and queue none."""

    @abstractmethod
    def schedule(self, free_replicas: Sequence[int]) -> list[Job]:
        """Choose the next batch for one of these replicas, or return an empty list if there is none.

        Set `replica`, `span` and `in_flight` on each job that is returned. Keep within the limits, and within each
        job's `batch_limit` and `max_concurrency`.
        """

    @abstractmethod
    def advance(self, job: Job, position: int) -> None:
        """Note that a job's step succeeded, and that its next step begins at `position`."""

    @abstractmethod
    def split(self, jobs: Sequence[Job], failed_size: int) -> None:
        """Note that a batch of `failed_size` jobs failed. They must run the same step again, in smaller batches."""

    @abstractmethod
    def reset_batch_limits(self) -> None:
        """Undo every `split`. A request has failed alone, so the size of the batches was not the cause."""

    @abstractmethod
    def restart(self, jobs: Sequence[Job]) -> None:
        """Reset running jobs whose work is lost, and make them wait again, whatever the queue limit."""

    @abstractmethod
    def remove(self, job: Job) -> None:
        """Forget a job, waiting or running, that has ended."""

    def jobs_to_preempt(self) -> list[Job]:
        """The running jobs that should give up their cache now. The engine releases and restarts them.

        Return only jobs that have `can_restart` and are not in flight.
        """
        return []

    def cache_full(self, jobs: Sequence[Job]) -> None:
        """Note that these jobs' batch found the KV cache full. They must run the same step again, once there is room.

        This is called only if the scheduler has started more jobs than their `Cost.cache_tokens` allow.
        """
        raise NotImplementedError(f"the {self.name!r} scheduler has overfilled the cache, so it must define cache_full")

    def suspend_jobs(self) -> list[Job]:
        """Choose running jobs to give up their cache now, set their `position` to 0 and `resume_at`, and return them.

        Their cost must grow, and they may not be in flight. They keep their replica, and their output so far.
        """
        return []

    def note_cached(self, job: Job, num_tokens: int) -> None:  # noqa: B027
        """Note that other jobs on this one's replica can now skip the first tokens of its input."""

    def replica_lost(self, replica: int) -> None:  # noqa: B027
        """Note that a replica is down. It is in no list of free replicas until `replica_ready`."""

    def replica_ready(self, replica: int) -> None:  # noqa: B027
        """Note that a lost replica has started again."""
