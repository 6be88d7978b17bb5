"""The folder and the database of video jobs."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from omni_core import Output, SetupError, VideoRequest
from omni_server.jobs.store import VideoJobStore
from omni_server.settings import ServerSettings

SCHEMA_1 = Path(__file__).parents[1] / "fixtures/jobs_schema_1.sqlite"


def test_jobs_of_schema_1_open_whole(tmp_path):
    shutil.copy(SCHEMA_1, tmp_path / "jobs.sqlite")
    with closing(VideoJobStore(tmp_path)) as store:
        assert [job.status for job in store.page(None, 9, True)] == ["completed", "queued"]
        [(job, starts)] = store.unfinished()
        request = VideoRequest(**store.request_fields(job.id))
        assert starts == 1
        assert request.prompt == "a cat'; --"
        assert request.seed == 7
        assert request.image == [b"first", b"last"]


def test_a_stored_video_has_its_sound(tmp_path):
    output = Output(frames=[Image.new("RGB", (16, 16))] * 4, fps=8, audio=np.zeros((1, 8000)), sample_rate=16_000)
    with closing(VideoJobStore(tmp_path)) as store:
        store.save_video("job", output)
        with av.open(store.video_path("job")) as video:
            assert [stream.type for stream in video.streams] == ["video", "audio"]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    assert ServerSettings().job_folder() == Path.home() / ".local/share/omni-core"
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert ServerSettings().job_folder() == tmp_path / "omni-core"


def test_a_folder_that_cannot_be_used(tmp_path):
    with closing(VideoJobStore(tmp_path)), pytest.raises(SetupError, match="another server is using"):
        VideoJobStore(tmp_path)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(SetupError, match="schema 99"):
        VideoJobStore(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/jobs.sqlite").write_text("not a database" * 99)
    with pytest.raises(SetupError, match="cannot keep video jobs"):
        VideoJobStore(tmp_path / "other")
