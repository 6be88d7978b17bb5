"""A third-party executor, which runs each replica of a model on a thread of this process.

It does not restart a worker. For workers in other processes, subclass `omni_core.sdk.SupervisedExecutor`, which does.
"""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import omni_core as oc

OMNI_INTERFACE = 2


class ThreadExecutor(oc.Executor):
    name = "threads"

    def __init__(self, spec: oc.RunnerSpec, observer: oc.ReplicaObserver) -> None:
        settings = spec.settings
        if settings.pipeline_parallel_size > 1 or settings.step_timeout or settings.worker_start_timeout:
            raise oc.SetupError("the threads executor has no pipeline stages and no timeouts")
        self.replicas = settings.data_parallel_size
        # A pool of one thread keeps a worker on one thread, and its messages in order.
        self.threads = [ThreadPoolExecutor(1) for _ in range(self.replicas)]
        self.workers: list[oc.Worker] = []
        try:
            for replica, thread in enumerate(self.threads):
                self.workers.append(thread.submit(oc.Worker, spec_for(replica, spec)).result())
        except BaseException:
            self.close()
            raise
        sizes = [worker.runner.cache_tokens for worker in self.workers if worker.runner.cache_tokens]
        self.cache_tokens = min(sizes, default=None)

    def submit(self, replica: int, batch: oc.Batch) -> Future[oc.BatchResult]:
        return self.threads[replica].submit(self.workers[replica].handle, batch)

    def release(self, replica: int, message: oc.Release) -> None:
        self.threads[replica].submit(self.workers[replica].handle, message)

    def close(self) -> None:
        for thread in self.threads:
            thread.shutdown()


def spec_for(replica: int, spec: oc.RunnerSpec) -> oc.RunnerSpec:
    """Replicas share the host, and otherwise each takes the next device."""
    if spec.platform.is_host:
        return spec
    return replace(spec, device_index=spec.device_index + replica)


@oc.hookimpl
def omni_executors() -> list[type[oc.Executor]]:
    return [ThreadExecutor]


if __name__ == "__main__":
    options = {"plugins": [sys.modules[__name__]], "distributed_executor_backend": "threads", "data_parallel_size": 2}
    with oc.Omni("sentence-transformers/all-MiniLM-L6-v2", **options) as omni:
        for result in omni.embed(["a cat", "a dog"]):
            print(result.embedding[:4])
