"""Run by a test, inside a network namespace that has only loopback."""

import fcntl
import os
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path

from omni_core import Omni
from omni_ray.cluster import private_environment

SET_FLAGS, UP = 0x8914, 1
with socket.socket() as control:
    fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH14x", b"lo", UP))

with tempfile.TemporaryDirectory() as home:
    os.environ.update(private_environment(Path(home)))
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        prompts, fields = [f"text {index}" for index in range(48)], {"max_tokens": 60, "ignore_eos": True, "seed": 1}
        settings = {"distributed_executor_backend": "ray", "ray_address": cluster.address, "data_parallel_size": 2}
        with Omni(sys.argv[1], max_num_seqs=4, **settings) as omni:
            expected, engine = [result.token_ids for result in omni.chat(prompts, **fields)], omni.engine
            names, results = engine.add(prompts, **fields), []
            while len(results) < 8 or {job.replica for job in engine.scheduler.running} != {0, 1}:
                results += engine.step()
            cluster.remove_node(second, allow_graceful=False)
            while engine.has_unfinished():
                results += engine.step()
            made = {result.request_id: result.token_ids for result in results}
            equal = sum(made[name] == tokens for name, tokens in zip(names, expected, strict=True))
            cluster.add_node(**node)
            deadline = time.monotonic() + 120
            while engine.status().replicas_ready < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            print(f"{equal} equal, {engine.status().replicas_lost} lost, {engine.status().replicas_ready} ready")
    finally:
        cluster.shutdown()
