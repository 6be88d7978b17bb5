"""Outputs are written aside, so that a failure costs no older file."""

import os
from pathlib import Path

import pytest
from PIL import Image

from omni_core import Output, SetupError
from omni_io import OutputGuard, streamed_file, write_text_file, written_aside


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


def test_a_write_that_fails_leaves_the_older_file_and_no_draft(tmp_path):
    path = tmp_path / "a.mp4"
    path.write_text("older")
    with pytest.raises(UnicodeEncodeError):
        write_text_file(path, "\ud800")
    with pytest.raises(Exception, match="avcodec_open2"):  # H.264 has no odd sizes
        Output(frames=[Image.new("RGB", (33, 33))], fps=8).save_video(path)
    assert contents(tmp_path) == ["older"]


def test_a_file_that_is_replaced_keeps_its_link_and_its_permissions(tmp_path):
    path = tmp_path / f"{'é' * 120}.txt"
    path.write_text("older")
    path.chmod(0o600)
    (tmp_path / "link.txt").symlink_to(path)
    with written_aside(tmp_path / "link.txt") as draft:
        assert (draft.suffix, draft.stat().st_mode & 0o777) == (".txt", 0o600)
        draft.write_text("newer")
    assert (tmp_path / "link.txt").is_symlink()
    assert (contents(tmp_path), path.stat().st_mode & 0o777) == (["newer", "newer"], 0o600)


def test_a_pipe_is_written_as_it_is():
    reading, writing = os.pipe()
    path = Path(f"/dev/fd/{writing}")
    OutputGuard(settings={}).check(path)
    write_text_file(path, "text")
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == "text"


@pytest.mark.parametrize("older", [[], ["older"]])
def test_a_stream_that_fails_keeps_its_lines_and_the_older_file(older, tmp_path, capsys):
    path = tmp_path / "out.jsonl"
    for text in older:
        path.write_text(text)

    def interrupted_run():
        with streamed_file(path) as stream:
            stream.write("first")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_run()
    assert contents(tmp_path) == ["first", *older]
    assert path.read_text() == (older or ["first"])[0]
    assert all(other.name in capsys.readouterr().err for other in tmp_path.iterdir() if other != path)
    with streamed_file(path) as stream:
        stream.write("whole")
    assert path.read_text() == "whole"


@pytest.mark.parametrize("name", ["in.txt", "soft", "hard", "omni.toml", "lora.bin", "model/config.json", "hub/blob"])
def test_no_file_that_is_read_may_be_an_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    for path in map(Path, ["in.txt", "lora.bin", "model/config.json", "model/vectors.jsonl", "hub/blob"]):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    Path("soft").symlink_to("in.txt")
    Path("hard").hardlink_to("in.txt")
    Path("omni.toml").write_text('lora_modules = {ink = "lora.bin"}')
    monkeypatch.setenv("OMNI_CONFIG", "omni.toml")

    guard = OutputGuard("model", {"image": ["in.txt"], "prompt": "\0" + "a" * 5000}, settings={})
    with pytest.raises(SetupError, match=f"cannot write {name}: it (is an input|belongs to a model)"):
        guard.check(Path(name))
    guard.check(Path("model/vectors.jsonl"))
    with pytest.raises(SetupError, match="another output goes there"):
        guard.check(tmp_path / "model/vectors.jsonl")
