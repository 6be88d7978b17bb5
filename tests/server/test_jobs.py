"""Video jobs through outages, crashes and damage. The model is a toy, so that a test decides when each step ends."""

import asyncio
import json
import shutil
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest
from PIL import Image

import omni_core as oc
from omni_io import written_aside
from omni_server.jobs.manager import VideoJobManager
from omni_server.jobs.store import VideoJobStore
from support.serving import ExecutorControl, data_url, eventually, frames_of, in_process, png

OTHER_ID = "video_" + "ab" * 16
ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann", "bob"))
KEYS = {"api_key": ["ann", "bob"]}


class ToyVideos(oc.RunnerFamily):
    """A family of video models, and its plugin. A step waits while a prompt in its batch is in `held`."""

    OMNI_INTERFACE = 2
    name = "toy-videos"
    priority = 1

    def __init__(self):
        self.control = ExecutorControl()
        self.held = set()
        self.started = []  # the requests, as the runner gets them
        self.stepping = []  # the prompts of the step under way
        self._changed = threading.Condition()

    @oc.hookimpl
    def omni_runners(self):
        return [self]

    def serves(self, model):
        return model == "toy"

    def make_preparer(self, spec):
        return ToyPreparer()

    def runner(self, spec):
        return ToyRunner(self)

    def wait_while_held(self, prompts):
        with self._changed:
            self.stepping = prompts
            self._changed.wait_for(lambda: self.held.isdisjoint(prompts), 60)
            self.stepping = []

    def let_go(self):
        with self._changed:
            self.held.clear()
            self._changed.notify_all()


class ToyPreparer(oc.Preparer):
    request_type = oc.VideoRequest

    def prepare(self, request):
        filled = request.model_copy(update={"width": 16, "height": 16, "num_frames": 1, "fps": 1.0})
        return oc.Prepared(filled, oc.Cost(2))


class ToyRunner(oc.Runner):
    """Takes two steps. The first is held by the prompt, and the second by the prompt with "later " before it."""

    def __init__(self, family):
        self.family = family
        self.prompts = {}

    def step(self, batch):
        for work in batch.work:
            if work.start:
                self.family.started.append(work.start.request)
                self.prompts[work.ticket] = work.start.request.prompt
        self.family.wait_while_held(["later " * work.position + self.prompts[work.ticket] for work in batch.work])
        video = oc.Output(frames=[Image.new("RGB", (16, 16))], fps=1.0, generator_device="host")
        video.warnings, video.digest = ["see /usr/lib/a.txt"], "v1:a:b"
        return [
            oc.Outcome(work.ticket, work.position + 1, (work.position + 1, 2), video if work.position else None)
            for work in batch.work
        ]

    def release(self, ticket):
        self.prompts.pop(ticket, None)


class Videos:
    """A client of the jobs of a server that has the toy as each of its models."""

    def __init__(self, http, toys, omnis):
        self.http = http
        self.toys = toys
        self.toy = toys["a"]
        self.engine = omnis["a"].engine

    async def submit(self, prompt, **fields):
        reply = await self.http.post("/v1/videos", json={"model": "a", "prompt": prompt, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()["id"]

    async def get(self, job):
        return (await self.http.get(f"/v1/videos/{job}")).json()

    async def statuses(self):
        return [job["status"] for job in (await self.http.get("/v1/videos?order=asc")).json()["data"]]

    async def until(self, *statuses):
        async def reached():
            return await self.statuses() == list(statuses)

        await eventually(reached)

    def lose_the_worker(self):
        self.toy.control.observer(0, oc.DeviceLostError("killed"))

    def fail_to_start_one(self):
        self.toy.control.observer(0, oc.EngineDeadError("no worker can be started"))

    def start_one(self):
        self.toy.control.observer(0, None)


@asynccontextmanager
async def serving(folder, held=(), models="a", video_expiry=600, **settings):
    toys = {name: ToyVideos() for name in models}
    omnis = {name: toy.control.open("toy", toy, **settings) for name, toy in toys.items()}
    for toy in toys.values():
        toy.held.update(held)
    try:
        async with in_process(omnis, folder, video_expiry=video_expiry) as http:
            yield Videos(http, toys, omnis)
    finally:
        for name, omni in omnis.items():
            toys[name].let_go()
            omni.close()


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database, database:
        return database.execute(statement, values).fetchall()


def starts(folder):
    return [count for (count,) in sql(folder, "SELECT starts FROM jobs ORDER BY id")]


def after_a_crash(folder):
    """A folder with the database that the server would leave if it were killed now."""
    copy = folder.with_name(folder.name + "+")
    copy.mkdir()
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as old, closing(sqlite3.connect(copy / "jobs.sqlite")) as new:
        old.backup(new)
    return copy


def files_in(folder):
    return sorted(path.name for path in (folder / "videos").iterdir())


async def complete_jobs(folder, count):
    async with serving(folder) as videos:
        before = await videos.statuses()
        ids = [await videos.submit("a cat") for _ in range(count)]
        await videos.until(*before, *["completed"] * count)
    return ids


def test_only_the_files_of_a_deleted_job_are_removed(tmp_path):
    async def scenario():
        [job] = await complete_jobs(tmp_path, 1)
        theirs = ["video_holiday.mov", f"{OTHER_ID}.mp4", f"{OTHER_ID}.draft", f"{job}.mp4.bak", f"{job} (copy).mp4"]
        for name in theirs:
            (tmp_path / "videos" / name).write_text("mine")
        folders = ["video_projects", f"{job}.draft"]
        for name in folders:
            (tmp_path / "videos" / name).mkdir()
        async with serving(tmp_path) as videos:
            assert (await videos.http.delete(f"/v1/videos/{OTHER_ID}")).status_code == 404
            assert (await videos.http.delete(f"/v1/videos/{job}")).status_code == 200
        assert files_in(tmp_path) == sorted(theirs + folders)

    asyncio.run(scenario())


@pytest.mark.parametrize("database", ["missing", "empty", "older"])
def test_no_video_goes_because_the_database_does_not_know_it(tmp_path, database):
    async def scenario():
        await complete_jobs(tmp_path, 1)
        older = (tmp_path / "jobs.sqlite").read_bytes()
        await complete_jobs(tmp_path, 1)
        made = files_in(tmp_path)
        (tmp_path / "jobs.sqlite").unlink()
        if database != "missing":
            (tmp_path / "jobs.sqlite").write_bytes({"empty": b"", "older": older}[database])
        for _ in range(2):  # at the second start, the database is no longer new
            await complete_jobs(tmp_path, 1)
        assert len(made) == 2
        assert set(made) <= set(files_in(tmp_path))

    asyncio.run(scenario())


def test_a_row_cannot_name_a_file_that_is_no_jobs(tmp_path):
    async def scenario():
        await complete_jobs(tmp_path, 2)
        (tmp_path / "holiday.mp4").write_text("mine")
        sql(tmp_path, "UPDATE jobs SET expires_at = 1")
        sql(tmp_path, "UPDATE jobs SET id = '../holiday' WHERE rowid = 1")
        async with serving(tmp_path) as videos:
            await videos.until()
        assert (tmp_path / "holiday.mp4").exists()

    asyncio.run(scenario())


def test_jobs_wait_through_an_outage(tmp_path):
    async def scenario():
        async with serving(tmp_path, held=["later 0"], max_num_seqs=2) as videos:
            await videos.submit("0")
            await videos.until("in_progress")
            for index in range(1, 4):  # one goes to the engine's queue, and two stay with the server
                await videos.submit(str(index))
            await eventually(lambda: starts(tmp_path) == [1, 1, 0, 0])
            videos.lose_the_worker()
            assert await videos.statuses() == ["queued"] * 4
            assert (await videos.http.get("/health")).status_code == 503
            videos.fail_to_start_one()
            videos.toy.let_go()
            await eventually(lambda: starts(tmp_path) == [0] * 4)
            assert await videos.statuses() == ["queued"] * 4
            refused = await videos.http.post("/v1/videos", json={"prompt": "new"})
            assert refused.status_code == 503
            assert refused.json()["error"]["code"] == "engine_dead"
            videos.start_one()
            await videos.until(*["completed"] * 4)

    asyncio.run(scenario())


def test_a_job_that_keeps_causing_outages_fails_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_server.jobs.manager._RETRY_SECONDS", 0)

    async def scenario():
        async with serving(tmp_path, held=["bad"], max_num_seqs=1) as videos:
            bad = await videos.submit("bad")
            await videos.submit("good")
            for _ in range(5):
                await eventually(lambda: videos.engine.status().running == 1)
                videos.lose_the_worker()
                videos.fail_to_start_one()
                videos.start_one()
            videos.toy.let_go()
            await videos.until("failed", "completed")
            assert "went down 5 times" in (await videos.get(bad))["error"]["message"]

    asyncio.run(scenario())


def test_a_job_that_kills_the_server_in_its_first_step_fails_at_the_third_and_alone(tmp_path):
    async def scenario():
        folder = tmp_path / "data"
        options = {"held": ["bad", "beside"], "models": "ab", "max_num_seqs": 1}
        async with serving(folder, **options) as videos:
            bad = await videos.submit("bad")
            await videos.submit("beside", model="b")
            await videos.submit("behind")
            await eventually(lambda: all(toy.stepping for toy in videos.toys.values()))
            folder = after_a_crash(folder)
        assert starts(folder) == [1, 1, 0]
        async with serving(folder, **options) as videos:
            await eventually(lambda: all(toy.stepping for toy in videos.toys.values()))
            folder = after_a_crash(folder)
        async with serving(folder, **options) as videos:
            await eventually(lambda: videos.toy.stepping == ["bad"])
            folder = after_a_crash(folder)
        assert starts(folder) == [3, 2, 0]
        async with serving(folder, models="ab") as videos:
            await videos.until("failed", "completed", "completed")
            assert "went down 3 times" in (await videos.get(bad))["error"]["message"]
            assert [request.prompt for request in videos.toy.started] == ["behind"]

    asyncio.run(scenario())


def test_a_clean_stop_counts_against_no_job(tmp_path):
    async def scenario():
        async with serving(tmp_path, held=["later 0"], max_num_seqs=2) as videos:
            for index in range(3):
                await videos.submit(str(index))
            await eventually(lambda: "later 0" in videos.toy.stepping and starts(tmp_path) == [1, 1, 0])
        assert starts(tmp_path) == [0, 0, 0]

    asyncio.run(scenario())


def test_jobs_start_in_order_after_a_restart_however_slow_the_disk_is_for_the_first(tmp_path, monkeypatch):
    add_to_starts = VideoJobStore.add_to_starts
    second_was_counted = threading.Event()

    async def scenario():
        async with serving(tmp_path, held=["0"]) as videos:
            first, *_ = [await videos.submit(str(index)) for index in range(3)]

        def delay_the_first(store, job, change):
            if job == first:
                second_was_counted.wait(0.3)  # it times out, unless the second job overtakes
            add_to_starts(store, job, change)
            second_was_counted.set()

        monkeypatch.setattr(VideoJobStore, "add_to_starts", delay_the_first)
        async with serving(tmp_path) as videos:
            await videos.until(*["completed"] * 3)
            return [request.prompt for request in videos.toy.started]

    assert asyncio.run(scenario()) == ["0", "1", "2"]


def test_a_burst_of_jobs_fills_the_engine_and_the_queue_and_no_more(tmp_path):
    async def scenario():
        async with serving(tmp_path, held=["a cat"], max_num_seqs=1, max_waiting_queue_length=2) as videos:
            await videos.submit("a cat")
            await eventually(lambda: videos.toy.stepping)
            replies = await asyncio.gather(*(videos.http.post("/v1/videos", json={"prompt": "x"}) for _ in range(6)))
            assert 'omni_waiting{model="a"} 2' in (await videos.http.get("/metrics")).text
            return sorted(reply.status_code for reply in replies)

    assert asyncio.run(scenario()) == [200, 200, 503, 503, 503, 503]


def test_a_finished_job_expires_with_its_video(tmp_path):
    async def scenario():
        [kept] = await complete_jobs(tmp_path, 1)
        async with serving(tmp_path, video_expiry=0.1) as videos:
            await videos.submit("a cat")
            await videos.until("completed")
            assert (await videos.get(kept))["status"] == "completed"
        assert files_in(tmp_path) == [f"{kept}.mp4"]

    asyncio.run(scenario())


DAMAGE = ["{", "[]", "null", "{}", '{"id": 1, "seed": "x"}', "[" * 5000, b"\xff\xfe\x00", 7]


@pytest.mark.parametrize("column", ["job", "request"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_damaged_row_fails_that_job_alone(tmp_path, column, is_finished):
    async def scenario():
        async with serving(tmp_path, held=[] if is_finished else ["a cat"]) as videos:
            *damaged, sound = [await videos.submit("a cat") for _ in range(len(DAMAGE) + 1)]
            if is_finished:
                await videos.until(*["completed"] * (len(DAMAGE) + 1))
        for job, damage in zip(damaged, DAMAGE, strict=True):
            sql(tmp_path, f"UPDATE jobs SET {column} = CAST(? AS TEXT) WHERE id = ?", damage, job)

        # The request of a finished job is never read again, so its video is not lost over that.
        expected = "completed" if is_finished and column == "request" else "failed"
        async with serving(tmp_path) as videos:
            await videos.until(*[expected] * len(DAMAGE), "completed")
            for job in damaged:
                shown = await videos.get(job)
                assert shown["id"] == job
                assert shown["status"] == expected
                if expected == "failed":
                    assert shown["error"]["code"] == "job_damaged"
                    assert (await videos.http.get(f"/v1/videos/{job}/content")).status_code == 422
                assert (await videos.http.delete(f"/v1/videos/{job}")).status_code == 200
            assert len(frames_of((await videos.http.get(f"/v1/videos/{sound}/content")).content)) == 1
        assert files_in(tmp_path) == [f"{sound}.mp4"]

    asyncio.run(scenario())


@pytest.mark.parametrize("field", ["image", "control_image"])
def test_a_stored_request_can_name_no_file(tmp_path, field):
    async def scenario():
        async with serving(tmp_path, held=["a cat"]) as videos:
            await videos.submit("a cat")
        sql(tmp_path, "UPDATE jobs SET request = ?", json.dumps({"seed": 1, field: str(tmp_path / "secret.png")}))
        async with serving(tmp_path) as videos:
            await videos.until("failed")
            assert videos.toy.started == []

    asyncio.run(scenario())


def test_a_job_keeps_its_pictures_and_its_empty_negative_prompt_through_a_restart(tmp_path):
    image, *controls = (Image.new("L", (4, 4), grey) for grey in range(3))

    async def scenario():
        async with serving(tmp_path, held=["a cat"]) as videos:
            pictures = {"input_reference": data_url(image), "control_image": list(map(data_url, controls))}
            await videos.submit("a cat", negative_prompt="", **pictures)
            form = {"prompt": "a cat", "negative_prompt": "", "size": ""}
            await videos.http.post("/v1/videos", data=form, files={"control_image": png(controls[0])})
        async with serving(tmp_path) as videos:
            await videos.until("completed", "completed")
            return videos.toy.started

    both, control_only = asyncio.run(scenario())
    assert both.image == [png(image)]
    assert both.control_image == list(map(png, controls))
    assert both.negative_prompt == ""
    assert control_only.image is None
    assert control_only.control_image == [png(controls[0])]
    assert control_only.negative_prompt == ""


def test_the_released_database_runs_its_queued_job(tmp_path, request):
    shutil.copy(request.path.parents[1] / "fixtures/jobs_schema_1.sqlite", tmp_path / "jobs.sqlite")
    sql(tmp_path, "UPDATE jobs SET job = replace(job, '\"wan\"', '\"a\"')")
    sql(tmp_path, "UPDATE jobs SET expires_at = 1e12 WHERE expires_at IS NOT NULL")
    [(finished,)] = sql(tmp_path, "SELECT job FROM jobs WHERE expires_at IS NOT NULL")

    async def scenario():
        async with serving(tmp_path) as videos:
            await videos.until("completed", "completed")
            assert await videos.get(json.loads(finished)["id"]) == json.loads(finished)
            return videos.toy.started

    [ran] = asyncio.run(scenario())
    assert ran.prompt == "a cat'; --"
    assert ran.seed == 7
    assert ran.image == [b"first", b"last"]


@pytest.fixture
def models():
    toy = ToyVideos()
    with toy.control.open("toy", toy) as omni:
        yield {"a": omni}


async def listed(http, headers):
    return (await http.get("/v1/videos?order=asc", headers=headers)).json()["data"]


def test_a_job_belongs_to_its_key_also_after_a_restart(models, tmp_path):
    async def check_only_ann_has(http, job):
        assert await listed(http, BOB) == []
        for method, path in [("GET", job), ("GET", f"{job}/content"), ("DELETE", job)]:
            reply = await http.request(method, f"/v1/videos/{path}", headers=BOB)
            assert "no video job" in reply.json()["error"]["message"]
        [shown] = await listed(http, ANN)
        assert shown["id"] == job
        assert "owner" not in shown

    async def scenario():
        async with in_process(models, tmp_path, **KEYS) as http:
            job = (await http.post("/v1/videos", json={"prompt": "a cat"}, headers=ANN)).json()["id"]
            await check_only_ann_has(http, job)
            await eventually(lambda: sql(tmp_path, "SELECT id FROM jobs WHERE expires_at"))
        async with in_process(models, tmp_path, api_key=["bob", "ann"]) as http:
            await check_only_ann_has(http, job)
            assert (await listed(http, ANN))[0]["warnings"] == ["see a.txt"]
            stored = await http.get(f"/v1/videos/{job}/content", headers=ANN)
            direct = await http.post("/v1/videos/sync", json={"prompt": "a cat"}, headers=ANN)
            for video in (stored, direct):
                assert (video.headers["x-warnings"], video.headers["x-digest"]) == ("see a.txt", "v1:a:b")
        async with in_process(models, tmp_path) as http:
            assert await listed(http, {}) == []

    asyncio.run(scenario())


def test_jobs_of_schema_1_go_to_the_first_key_and_lose_their_models_path(models, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/jobs_schema_1.sqlite", tmp_path / "jobs.sqlite")
    sql(tmp_path, "UPDATE jobs SET job = json_set(job, '$.model', iif(expires_at, '/srv/gone', '/srv/a'))")
    sql(tmp_path, "UPDATE jobs SET expires_at = 4e9 WHERE expires_at")
    sql(tmp_path, "DELETE FROM pictures")

    async def scenario():
        with closing(VideoJobStore(tmp_path)) as store:
            async with in_process(models, **KEYS) as http:
                http.service.jobs = jobs = VideoJobManager(models, store, 600, aliases={"/srv/a": "a"})
                await jobs.start()
                await eventually(lambda: not store.unfinished())
                await jobs.stop(asyncio.Event())
                shown = [(job["model"], job["status"]) for job in await listed(http, ANN)]
                assert shown == [("gone", "completed"), ("a", "completed")]
                assert await listed(http, BOB) == []

    asyncio.run(scenario())


def test_the_drafts_of_a_killed_server_go_with_their_job(tmp_path):
    [job] = asyncio.run(complete_jobs(tmp_path, 1))
    with closing(VideoJobStore(tmp_path)) as store, suppress(FileNotFoundError), written_aside(store.video_path(job)):
        (tmp_path / f"videos/{job}.draft").touch()
        assert len(files_in(tmp_path)) == 3
        store.delete(job)
        assert files_in(tmp_path) == []
