"""Kills one of two Ray nodes under load. A test runs this inside a network namespace that has only loopback."""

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

NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
PROMPTS = [f"text {index}" for index in range(48)]
FIELDS = {"max_tokens": 60, "ignore_eos": True, "seed": 1}


def bring_up_loopback():
    """Do what `ip link set lo up` does."""
    set_flags = 0x8914
    is_up = 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH14x", b"lo", is_up))


def replies_while_a_node_dies(engine, cluster, node):
    names = engine.add(PROMPTS, **FIELDS)
    results = []
    while len(results) < 8 or {job.replica for job in engine.scheduler.running} != {0, 1}:
        results += engine.step()
    cluster.remove_node(node, allow_graceful=False)
    while engine.has_unfinished():
        results += engine.step()
    by_id = {result.request_id: result.token_ids for result in results}
    return [by_id[name] for name in names]


def run(model, cluster):
    second_node = cluster.add_node(**NODE)
    settings = {"distributed_executor_backend": "ray", "ray_address": cluster.address, "data_parallel_size": 2}
    with Omni(model, max_num_seqs=4, **settings) as omni:
        expected = [result.token_ids for result in omni.chat(PROMPTS, **FIELDS)]
        replies = replies_while_a_node_dies(omni.engine, cluster, second_node)
        equal = sum(reply == tokens for reply, tokens in zip(replies, expected, strict=True))

        cluster.add_node(**NODE)
        deadline = time.monotonic() + 120
        while omni.engine.status().replicas_ready < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        status = omni.engine.status()
        print(f"{equal} equal, {status.replicas_lost} lost, {status.replicas_ready} ready")


def main():
    bring_up_loopback()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(private_environment(Path(home)))
        from ray.cluster_utils import Cluster  # Ray reads the environment as it is imported

        cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
        try:
            run(sys.argv[1], cluster)
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
