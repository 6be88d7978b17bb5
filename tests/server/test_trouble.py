"""Overload, out of memory, dead workers, restarts and a full disk."""

import json
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import psutil
import pytest

from support.helpers import wait_until
from support.serving import Server, frames_of, is_gone, status_on, suspended

pytestmark = [pytest.mark.xdist_group("trouble"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SHORT_TEXT = {"extra_params": {"max_sequence_length": 8}}


def clip(server, steps=2, frames=5, size="16x16"):
    extra = {"num_frames": frames, "num_inference_steps": steps, "seed": 1, **SHORT_TEXT}
    return server.client.videos.create(prompt="a cat", size=size, extra_body=extra).id


def until(server, job, status):
    wait_until(lambda: server.client.videos.retrieve(job).status == status)
    return server.client.videos.retrieve(job)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def video_flags(data_dir):
    flags = ["--platform", "sim", "--sim-memory", "8MB", "--max-num-seqs", 1, "--max-waiting-queue-length", 2]
    return [*flags, "--data-dir", data_dir, "--max-inference-steps", 1000, "--shutdown-timeout", 600]


@pytest.fixture(scope="module")
def server(tiny, llama, video_flags, data_dir):
    (data_dir / "serve.toml").write_text("[models.llama]\nmax_num_seqs = 2")
    with Server({"llama": llama, "wan": tiny["wan"]}, *video_flags, "--config", data_dir / "serve.toml") as server:
        server.llama_worker, server.wan_worker = server.workers()
        yield server


def complete(server, **fields):
    fields = {
        "model": "llama",
        "prompt": "a",
        "seed": 1,
        "max_tokens": 250,
        "extra_body": {"ignore_eos": True},
        **fields,
    }
    return server.client.completions.create(**fields)


def test_overload_is_a_prompt_503_and_passes(server):
    with ThreadPoolExecutor(3) as pool, suspended(server.llama_worker):
        held = [pool.submit(complete, server, max_tokens=1)]
        server.wait_for("running", "llama", 1)
        held += [pool.submit(complete, server, prompt=["a"] * 5, max_tokens=1) for _ in range(2)]
        server.wait_for("waiting", "llama", 10)
        refused = server.http.post("/v1/completions", json={"prompt": "a"})
        assert refused.status_code == 503
        assert refused.headers["retry-after"] == "1"
        assert refused.json()["error"]["code"] == "queue_full"
        assert server.http.get("/health").status_code == 200
        assert server.metric("waiting", "llama") == 10
    assert [len(reply.result().choices) for reply in held] == [1, 5, 5]
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_a_flood_gets_one_answer_each(server):
    """There is room for four at most: two that run and two that wait. The others are refused meanwhile."""
    body = {"prompt": "a", "seed": 1}
    with ThreadPoolExecutor(16) as pool, suspended(server.llama_worker):
        asked = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(64)]
        wait_until(lambda: sum(reply.done() for reply in asked) >= 60)
    replies = [reply.result() for reply in asked]
    assert {reply.status_code for reply in replies} == {200, 503}
    assert len({reply.json()["choices"][0]["text"] for reply in replies if reply.is_success}) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_running_and_queued_work(server, stream):
    complete(server, max_tokens=1)  # so that no batch of an earlier test is still in flight
    body = json.dumps({"prompt": "a", "n": 16, "stream": stream}).encode()
    with suspended(server.llama_worker):  # only a cancel can empty the engine
        with server.begin_post("/v1/completions", len(body), body):
            server.wait_for("waiting", "llama", 14)
        server.wait_for("waiting", "llama", 0)
        assert server.metric("running", "llama") == 0


def test_jobs_queue_and_a_delete_frees_the_device(server):
    with suspended(server.wan_worker):
        first = clip(server, 1000)
        server.wait_for("running", "wan", 1)
        second = clip(server)
        third = clip(server)
        assert server.client.videos.retrieve(second).status == "queued"
        with pytest.raises(openai.InternalServerError, match="queue is full"):
            clip(server)
        with pytest.raises(openai.NotFoundError, match="the job is queued"):
            server.client.videos.download_content(second)
        assert complete(server, max_tokens=2).usage.completion_tokens == 2  # another model
        assert server.http.get("/health").status_code == 200
        server.client.videos.delete(first)
        assert server.metric("running", "wan") == 0
    until(server, third, "completed")


def test_out_of_memory_fails_that_request_alone(server):
    failed = until(server, clip(server, frames=257, size="1024x1024"), "failed")
    assert failed.error.code == "out_of_memory"
    assert "does not fit" in failed.error.message
    assert server.http.get(f"/v1/videos/{failed.id}/content").status_code == 422
    reply = server.http.post(
        "/v1/videos/sync", json={"prompt": "a", "size": "1024x1024", "num_frames": 257, **SHORT_TEXT}
    )
    assert reply.status_code == 507
    assert reply.headers["x-should-retry"] == "false"
    assert reply.json()["error"]["total_bytes"] == 8e6
    until(server, clip(server), "completed")
    assert server.metric("replicas_lost_total", "wan") == 0


def test_a_full_disk_fails_the_job_and_not_the_server(server):
    process = psutil.Process(server.process.pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    worker = server.wan_worker
    worker.suspend()
    job = clip(server)
    server.wait_for("running", "wan", 1)  # its start is on disk
    unwanted = clip(server)
    try:
        process.rlimit(psutil.RLIMIT_FSIZE, (100, before[1]))
        with pytest.raises(openai.InternalServerError, match="job store failed"):
            server.client.videos.delete(unwanted)
        assert server.client.videos.retrieve(unwanted).status == "failed"  # for whoever polls it
        worker.resume()
        assert until(server, job, "failed").error.code == "storage_failed"
        with pytest.raises(openai.InternalServerError, match="job store failed"):
            clip(server)
        assert server.http.get("/health").status_code == 200
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, before)
    until(server, clip(server), "completed")
    assert server.client.videos.retrieve(job).status == "failed"


def test_a_killed_worker_is_replaced(server):
    expected = complete(server).choices[0].text
    with ThreadPoolExecutor(2) as pool:
        with suspended(server.llama_worker):  # so that both requests are in the engine before either has a token
            plain = pool.submit(complete, server)
            server.wait_for("running", "llama", 1)
            streaming = pool.submit(complete, server, stream=True)
            server.wait_for("waiting", "llama", 1)
        stream = streaming.result()
        next(stream)
        server.llama_worker.kill()
    with pytest.raises(openai.APIError, match="SIGKILL; part of the reply was sent already"):
        list(stream)
    assert plain.result().choices[0].text == expected
    assert server.http.get("/health").json()["status"] == "ok"
    assert server.metric("replicas_lost_total", "llama") == 1


@pytest.fixture(scope="module")
def restarted(server, tiny, video_flags):
    """A new server on the jobs of the shared one, which is killed with a job done, one running and one queued."""
    done = until(server, clip(server), "completed").id
    workers = server.workers()
    with suspended(server.wan_worker):
        running = clip(server)
        server.wait_for("running", "wan", 1)
        queued = clip(server)
        server.process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    with Server({"wan": tiny["wan"]}, *video_flags) as restarted:
        restarted.jobs = (done, running, queued)
        yield restarted


def test_an_accepted_job_survives_kill_9(restarted, data_dir):
    done, running, queued = restarted.jobs
    until(restarted, queued, "completed")
    until(restarted, running, "completed")
    before, after = (frames_of(restarted.client.videos.download_content(job).read()) for job in (done, running))
    assert len(after) == 5
    np.testing.assert_array_equal(after, before)
    with closing(sqlite3.connect(data_dir / "jobs.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


def test_ctrl_c_twice_with_queued_jobs(restarted, data_dir):
    """It ends the restarted server, so it is the last test to use that."""
    server = restarted
    until(server, server.jobs[-1], "completed")
    first = clip(server, 1000)
    until(server, first, "in_progress")
    [worker] = server.workers()
    worker.suspend()
    jobs = [first, clip(server), clip(server)]
    with server.begin_post("/v1/videos", 99, b"{") as half:
        assert server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert status_on(half) == 503
    assert server.process.poll() is None  # it waits for the job in progress
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 130
    assert "Traceback" not in server.log()
    assert not worker.is_running()
    with closing(sqlite3.connect(data_dir / "jobs.sqlite")) as database:
        unfinished = database.execute("SELECT id, starts FROM jobs WHERE expires_at IS NULL ORDER BY id").fetchall()
    assert unfinished == [(job, 0) for job in jobs]


@pytest.mark.slow
def test_a_killed_stage_on_ray_shows_in_the_health_and_is_replaced(llama):
    with Server({"llama": llama}, "--distributed-executor-backend", "ray", "--pipeline-parallel-size", 2) as server:
        expected = complete(server).choices[0].text
        family = psutil.Process(server.process.pid).children(recursive=True)
        next(child for child in family if "ray::WorkerActor" in " ".join(child.cmdline())).kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert complete(server).choices[0].text == expected
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.slow
def test_jobs_wait_while_the_models_folder_is_away(tiny, tmp_path):
    folder = shutil.copytree(tiny["wan"], tmp_path / "wan")
    with Server({"wan": folder}, "--platform", "cpu", "--data-dir", tmp_path / "data") as server:
        [worker] = server.workers()
        worker.suspend()
        jobs = [clip(server) for _ in range(12)]
        folder.rename(tmp_path / "away")
        worker.kill()
        wait_until(lambda: "engine_dead" in server.http.post("/v1/videos", json={"num_frames": 0}).text)
        assert [job.status for job in server.client.videos.list()] == ["queued"] * 12
        (tmp_path / "away").rename(folder)
        for job in jobs:
            until(server, job, "completed")
