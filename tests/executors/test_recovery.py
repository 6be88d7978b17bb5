"""What the executors do when a worker is lost, and when none can start."""

import shutil
import socket

import psutil
import pytest
from safetensors.torch import load_file, save_file

from omni_core import DeviceLostError, EngineDeadError, Omni, SetupError
from omni_core.executors import supervisor
from support.helpers import drain, wait_until
from support.saboteur import HANGS, KILLS, Diary, Saboteur, SlowStart

FIELDS = {"max_tokens": 6, "ignore_eos": True, "seed": 3}
PROCESS = {"distributed_executor_backend": "process"}


@pytest.mark.parametrize(("token", "cause"), [(KILLS, "exit status 9"), (HANGS, "step_timeout, 2 s")])
def test_a_request_that_takes_a_worker_down_twice_is_failed_and_no_other(token, cause, llama):
    prompts = [{"prompt": "a"}, {"prompt": [token] * 3}, {"prompt": "b"}, {"prompt": "c"}]
    with Omni(llama, probes=[Saboteur()], max_num_seqs=3, step_timeout=2, **PROCESS) as omni:
        expected = [result.token_ids for result in omni.chat(prompts[:1] + prompts[2:], **FIELDS)]
        results = omni.chat(prompts, on_error="return", **FIELDS)
        error = results.pop(1).error
        assert isinstance(error, DeviceLostError)
        assert cause in str(error)
        assert "twice" in str(error)
        assert [result.token_ids for result in results] == expected
        assert omni.engine.status().replicas_lost == 2


def test_a_lost_device_is_noticed_when_idle_and_requests_fail_while_no_worker_can_start(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_ATTEMPTS", 1)
    model = shutil.copytree(llama, tmp_path / "model")
    diary = Diary(tmp_path)
    with Omni(model, probes=[diary], platform="sim", sim_kill_switch=tmp_path / "switch", **PROCESS) as omni:
        [expected] = omni.chat("a", **FIELDS)
        (tmp_path / "switch").touch()
        wait_until(lambda: omni.engine.status().replicas_lost == 1)
        assert omni.chat("a", **FIELDS)[0].token_ids == expected.token_ids
        (model / "model.safetensors").rename(tmp_path / "away")
        psutil.Process(max(diary.pids())).kill()
        with pytest.raises(EngineDeadError, match=r"no worker can be started.*safetensors"):
            omni.chat("a", **FIELDS)
        (tmp_path / "away").rename(model / "model.safetensors")
        wait_until(lambda: omni.engine.status().replicas_ready == 1)
        assert omni.chat("a", **FIELDS)[0].token_ids == expected.token_ids
    assert not any(map(psutil.pid_exists, diary.pids()))


@pytest.mark.xdist_group("executors")
def test_a_dead_actor_is_noticed_when_idle_and_replaced_while_the_other_replica_serves(llama, tmp_path):
    diary = Diary(tmp_path)
    hold = tmp_path / "hold"
    settings = {"platform": "sim", "distributed_executor_backend": "ray", "data_parallel_size": 2}
    with Omni(llama, probes=[diary, SlowStart(hold)], **settings) as omni:
        assert sorted(device for [device] in diary.read("device").values()) == ["sim:0", "sim:1"]
        [expected] = omni.chat("a", **FIELDS)
        hold.touch()
        psutil.Process(min(diary.pids())).kill()
        wait_until(lambda: omni.engine.status().replicas_ready == 1)
        assert [result.token_ids for result in omni.chat(["a"] * 3, **FIELDS)] == [expected.token_ids] * 3
        assert omni.engine.status().replicas_ready == 1
        hold.unlink()
        wait_until(lambda: omni.engine.status().replicas_ready == 2)
        omni.engine.add(["a"] * 4, **FIELDS)
        omni.engine.step()
        assert sorted(job.replica for job in omni.engine.scheduler.running) == [0, 0, 1, 1]
        assert [result.token_ids for result in drain(omni.engine).values()] == [expected.token_ids] * 4
        sockets = [c for child in psutil.Process().children(recursive=True) for c in child.net_connections("inet")]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


@pytest.mark.xdist_group("executors")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data_parallel_size": 2}, "needs distributed_executor_backend"),
        ({**PROCESS, "ray_address": "auto"}, "ray_address needs distributed_executor_backend 'ray'"),
        ({**PROCESS, "platform": "sim", "data_parallel_size": 3}, "3 workers need a device each, and sim has 2"),
        ({**PROCESS, "probes": [lambda: 0]}, "cannot be sent to a worker"),
        (
            {
                "distributed_executor_backend": "ray",
                "platform": "sim",
                "pipeline_parallel_size": 3,
                "ray_placement_timeout": 1,
            },
            r"no room within 1 s for 3 workers, each of which needs 1 SIM \(2 of 2 free\)",
        ),
    ],
)
def test_what_cannot_start_says_why(settings, cause, llama):
    with pytest.raises(SetupError, match=cause):
        Omni(llama, **settings)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:{}", "nothing answered at 127.0.0.1:.* within 0.5 s"),
        ("ray://127.0.0.1:{}", "HOST:PORT"),
        ("local", "HOST:PORT"),
    ],
)
def test_an_address_without_a_cluster_is_a_quick_error(address, cause, bert):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        settings = {"ray_address": address.format(silent.getsockname()[1]), "ray_placement_timeout": 0.5}
        with pytest.raises(SetupError, match=cause):
            Omni(bert, distributed_executor_backend="ray", **settings)


def test_a_message_that_cannot_be_pickled_fails_alone_and_replaced_weights_are_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_ATTEMPTS", 1)
    model = shutil.copytree(llama, tmp_path / "model")
    diary = Diary(tmp_path)
    message = {"role": "user", "content": "a"}
    with Omni(model, probes=[diary], **PROCESS) as omni:
        bad, good = omni.chat([[{**message, "hook": lambda: 0}], [message]], on_error="return", **FIELDS)
        assert "cannot be sent to a worker" in str(bad.error)
        assert good.token_ids == omni.chat([[message]], **FIELDS)[0].token_ids
        weights = load_file(model / "model.safetensors")
        save_file({name: -weight for name, weight in weights.items()}, tmp_path / "new")
        (tmp_path / "new").replace(model / "model.safetensors")
        psutil.Process(max(diary.pids())).kill()
        with pytest.raises(EngineDeadError, match=r"model\.safetensors has changed since the engine started"):
            omni.chat("a", **FIELDS)
