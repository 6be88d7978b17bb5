from omni_core.executors.process import ProcessExecutor
