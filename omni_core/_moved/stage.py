from omni_core.executors.worker_loop import run_worker as serve
