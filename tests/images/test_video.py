from concurrent.futures import ThreadPoolExecutor
from functools import partial

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from omni_core import Output
from omni_io import write_mp4
from support.helpers import omni_in_process, wait_until
from support.pictures import Spy, ask, noise_picture

pytestmark = pytest.mark.xdist_group("images/video")  # its tests share fixtures


def test_progress_counts_steps_and_both_transformers_pause(shared):
    events = []
    shared["wan"].generate(ask("wan", 0, 4), on_progress=events.append)
    assert [(event.done, event.total) for event in events] == [(step, 4) for step in range(5)]


def test_a_cancel_in_the_second_transformer_takes_one_call(tiny, load):
    model, calls = load(tiny["wan"], spy := Spy()), []
    spy.modules["transformer_2"].register_forward_hook(lambda *_: calls.append(1))
    [name] = model.engine.add(ask("wan", 0, 6))
    while not calls:
        model.engine.step()
    model.abort(name)
    model.close()
    assert calls == [1]


def test_seconds_give_the_nearest_valid_frame_count(shared):
    [result] = shared["wan"].generate(ask("wan", 0, 1, num_frames=None, seconds=1, fps=8))
    assert (len(result.frames), result.outputs[0].fps) == (9, 8)


def test_the_mp4_is_what_browsers_play_and_keeps_its_colours(tmp_path):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    Output(frames=[Image.new("RGB", (32, 16), colour) for colour in colours], fps=12.5).save_video(
        path := tmp_path / "a:b.mp4"
    )
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with av.open(f"file:{path}") as container:
        [stream] = container.streams
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12.5)
        seen = [frame.to_image().getpixel((8, 8)) for frame in container.decode(stream)]
    np.testing.assert_allclose(seen, colours, atol=4)


def test_video_and_edits_from_the_command_line(tiny, tmp_path):
    generate = partial(omni_in_process, "generate")
    noise_picture(0).save(picture := tmp_path / "in.png")
    shared = ["--prompt", "a cat", "--steps", 2, "--image", picture, "--size", "32x16"]
    done = generate(tiny["wan_i2v"], *shared, "--num-frames", 5, "--fps", 8, "-o", tmp_path / "out.mp4")
    assert done.returncode == 0
    assert "32x16, 5 frames" in done.stdout
    with av.open(tmp_path / "out.mp4") as container:
        assert len(list(container.decode(video=0))) == 5
    assert generate(tiny["sd"], *shared, "--mask", picture, "-o", tmp_path / "out.jpg").returncode == 0
    assert Image.open(tmp_path / "out.jpg").size == (32, 16)
    refused = generate(tiny["wan"], "--num-frames", 5, "-o", tmp_path / "out.png")
    assert (refused.returncode, refused.stderr) == (2, "omni: --num-frames does not go with a .png file\n")


def test_writing_a_video_leaves_no_threads(tmp_path):
    def write_and_wait_for_its_threads():
        before = {thread.id for thread in psutil.Process().threads()}
        write_mp4([Image.new("RGB", (64, 64))] * 3, 8, tmp_path / "a.mp4")
        wait_until(lambda: {thread.id for thread in psutil.Process().threads()} <= before)

    with ThreadPoolExecutor(1) as fresh:  # as a server's pool has many
        fresh.submit(write_and_wait_for_its_threads).result()
