"""Streams replies from `Omni`, in the caller's own process."""

import time

from hardware_report.chat.timing import Arrival, Reply
from hardware_report.models.workloads import Requests, token_text
from omni_core import Omni, Progress


def stream_in_python(omni: Omni, requests: Requests) -> list[Reply]:
    """Give all the requests in one call, and note when each token reaches `on_progress`."""
    replies = {str(number): Reply(request) for number, request in enumerate(requests)}
    named_requests = [reply.request | {"request_id": request_id} for request_id, reply in replies.items()]
    started = time.perf_counter()

    def note_arrival(progress: Progress) -> None:
        if progress.done:
            replies[progress.request_id].arrivals.append(Arrival(time.perf_counter() - started, progress.done))

    for result in omni.generate(named_requests, on_progress=note_arrival):
        reply = replies[result.request_id]
        reply.tokens = result.token_ids
        reply.generator_device = result.generator_device
    return list(replies.values())


def fast_paths_of(omni: Omni) -> dict[str, str]:
    """The record of the fast paths that a language model has tried so far, which comes with any result."""
    return omni.generate({"prompt": token_text([1]), "max_tokens": 1})[0].fast_paths
