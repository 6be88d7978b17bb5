"""What an executor needs to run its workers in other processes, as the `process` and `ray` executors do."""

from omni_core.executors.supervisor import ReplicaHandle, SupervisedExecutor
from omni_core.executors.worker_loop import run_worker

__all__ = ["ReplicaHandle", "SupervisedExecutor", "run_worker"]
