"""A third-party scheduler. As a package, this module would be named in the `omni_core` entry-point group."""

import sys

from omni_core import Engine, ImageRequest, Job, Scheduler, hookimpl

OMNI_INTERFACE = 2


class PriorityScheduler(Scheduler):
    name = "priority"

    def rank(self, job: Job) -> int:
        return job.priority


@hookimpl
def omni_schedulers() -> list[type[Scheduler]]:
    return [PriorityScheduler]


if __name__ == "__main__":
    with Engine(
        "google/ddpm-cifar10-32", plugins=[sys.modules[__name__]], scheduler="priority", max_num_seqs=1
    ) as engine:
        for name, priority in [("batch", 5), ("normal", 0), ("urgent", -5)]:
            engine.add(ImageRequest(request_id=name, priority=priority, num_inference_steps=2))
        while engine.has_unfinished():
            for result in engine.step():
                print(result.request_id)
