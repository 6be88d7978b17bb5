"""Forms one batch from running jobs, and divides its token budget among them."""

from collections import Counter

from omni_core.scheduler import Job


def fewest_tokens(job: Job) -> int:
    """The fewest tokens that a job's next step can take: one if its input can be read in chunks, or else all."""
    if job.cost.chunked:
        return 1
    return job.pending_tokens


def choose_batch(ready: list[Job], max_size: int, token_budget: int) -> tuple[list[Job], int]:
    """Take jobs in order for the next batch. Return them, and the size that their `batch_limit`s let it grow to."""
    if len(ready) > max_size:
        ready = _interleave_groups(ready)
    if not any(job.batch_limit for job in ready):
        return ready[: min(max_size, token_budget)], max_size
    batch: list[Job] = []
    for job in ready:
        size_with_job = min(max_size, job.batch_limit or max_size)
        if len(batch) < size_with_job:
            batch.append(job)
            max_size = size_with_job
    return batch[:token_budget], max_size  # each job takes at least one token


def _interleave_groups(jobs: list[Job]) -> list[Job]:
    """Order the jobs with the first of each group first, then the second of each, and so on."""
    seen: Counter[int] = Counter()
    place_in_group = {}
    for job in jobs:
        place_in_group[job] = seen[job.group]
        seen[job.group] += 1
    return sorted(jobs, key=place_in_group.__getitem__)


def share_token_budget(batch: list[Job], token_budget: int) -> None:
    """Set each job's `span`. Each job first gets the fewest tokens that it can use, so a long prompt stalls no reply.

    The rest of the budget goes in equal shares to the groups that are in prefill, and within a group, in order.
    """
    prefilling: dict[int, list[Job]] = {}  # by group
    for job in batch:
        job.span = fewest_tokens(job)
        if job.pending_tokens > job.span:
            prefilling.setdefault(job.group, []).append(job)
    spare_tokens = max(token_budget - sum(job.span for job in batch), 0)

    # The groups that need the least come first, so that the others get what they leave.
    groups = sorted(prefilling.values(), key=lambda jobs: sum(job.pending_tokens for job in jobs))
    for index, jobs in enumerate(groups):
        allowance = spare_tokens // (len(groups) - index)
        for job in jobs:
            extra = min(job.pending_tokens - job.span, allowance)
            job.span += extra
            allowance -= extra
            spare_tokens -= extra
