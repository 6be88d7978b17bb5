from omni_core.executors.supervisor import ReplicaHandle as Chain, SupervisedExecutor as RemoteExecutor
