"""What the Ray executor does on a cluster that the program has joined, and the environment of a private one."""

import os
from contextlib import ExitStack

import pytest

from omni_core import Omni, SetupError
from omni_ray import cluster
from support.helpers import python
from support.saboteur import Diary

ON_CLUSTER = {"distributed_executor_backend": "ray", "ray_address": "auto"}


def test_a_private_ray_finds_what_pip_installed_for_the_user(tmp_path):
    code = "import site; print(site.getusersitepackages())"
    private = {**os.environ, **cluster.private_environment(tmp_path)}
    assert python(code, env=private).stdout == python(code).stdout


@pytest.fixture
def join(monkeypatch):
    """Connects this process to a Ray on loopback, whose one node claims to have six CPUs and these resources."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 6}')
    with ExitStack() as cleanup:
        yield lambda **resources: cluster._start_private_cluster(resources, cleanup)


@pytest.mark.xdist_group("executors")
@pytest.mark.slow
def test_auto_refuses_the_cpu_on_a_cluster_that_has_accelerators(join, llama, monkeypatch):
    monkeypatch.setattr("omni_cuda.platform.CudaPlatform.auto_priority", None)  # as on a head that has none
    monkeypatch.setattr("omni_npu.platform.NpuPlatform.auto_priority", None)
    join(NPU=2)
    with pytest.raises(SetupError, match=r"'auto' chose 'cpu'.* the Ray cluster has 2 NPU; name the platform"):
        Omni(llama, **ON_CLUSTER)
    with Omni(llama, platform="cpu", **ON_CLUSTER) as omni:
        assert omni.chat("Hi", max_tokens=2)[0].token_ids


@pytest.mark.xdist_group("executors")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "threads"), [({}, 1), ({"platform": "sim"}, 3), ({"platform": "sim", "ray_cpus_per_worker": 2}, 2)]
)
def test_a_worker_with_a_device_gets_its_share_of_the_node(join, llama, tmp_path, caplog, settings, threads):
    join(SIM=2)
    diary = Diary(tmp_path)
    with Omni(llama, probes=[diary], **ON_CLUSTER, **settings):
        assert list(diary.read("threads").values()) == [[threads]]
    assert ("platform 'auto' chose 'cpu'" in caplog.text) == ("platform" not in settings)


@pytest.mark.xdist_group("executors")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("resource", "variables", "devices"),
    [
        ("GPU", {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}, ["sim:0", "sim:1"]),
        (
            "NPU",
            {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1", "ASCEND_RT_VISIBLE_DEVICES": "4,6"},
            ["sim:0", "sim:1"],
        ),
        ("NPU", {}, ["sim:0", "sim:0"]),  # each worker would see only its own
    ],
)
def test_each_worker_takes_the_device_that_ray_assigns(join, bert, tmp_path, monkeypatch, resource, variables, devices):
    monkeypatch.setattr("omni_sim.platform.SimPlatform.resource", resource)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    join(**{resource: 2})
    diary = Diary(tmp_path)
    with Omni(bert, platform="sim", data_parallel_size=2, probes=[diary], **ON_CLUSTER):
        assert sorted(device for [device] in diary.read("device").values()) == devices
