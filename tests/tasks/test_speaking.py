"""Speech and music models with random weights, against their libraries; and the command and the route."""

import base64
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import diffusers
import numpy as np
import openai
import pytest
import torch
import transformers

from omni_core import AsyncOmni, InvalidRequestError, Omni, Probe, SetupError
from omni_io import encode_audio
from omni_parity.report.text import as_text
from omni_transformers.speak.sentences import split_sentences
from parity.comparing import check, record
from support.helpers import omni_in_process
from support.serving import ThreadServer, service_for
from support.sounds import SAVERS, decoded, save_sound_model, stock_sounds
from support.speech import SENTENCES, WHISPER, audio_file, speak
from support.texts import SMOL

pytestmark = pytest.mark.xdist_group("tasks/speaking")
STORY = " ".join(SENTENCES[:4])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_sound_model(name, tmp_path_factory.mktemp(name)) for name in SAVERS}


@pytest.fixture(scope="module")
def vits(models):
    with Omni(models["vits"][0], platform="cpu") as omni:
        yield omni


class Gate(Probe):
    """Holds back every sentence but a text's first, while it is shut."""

    def __init__(self):
        self.is_open = threading.Event()
        self.is_open.set()
        self.begun = set()

    def on_step_input(self, ticket, inputs):
        assert ticket not in self.begun or self.is_open.wait(60)
        self.begun.add(ticket)
        return inputs


@pytest.fixture(scope="module")
def server(models):
    gate = Gate()
    with (
        AsyncOmni(models["vits"][0], platform="cpu", probes=[gate]) as omni,
        ThreadServer(service_for({"voice": omni})) as server,
    ):
        server.gate = gate
        yield server


@pytest.mark.parametrize("name", ["vits", "speecht5", "musicgen", "bark"])
def test_a_seed_gives_stocks_waveform_beside_another_request(name, models, load):
    folder, settings = models[name]
    expected, rate = stock_sounds(folder, settings, ["Hello"], 3, **{"speaker_id": 0} if name == "vits" else {})
    other, result = load(folder, **settings).speak([{"input": "Hello", "seed": 4}, {"input": "Hello", "seed": 3}])
    np.testing.assert_allclose(result.audio, expected, atol=1e-4)
    assert (result.sample_rate, result.warnings) == (rate, [])
    assert other.audio.shape != expected.shape or np.abs(other.audio - expected).max() > 1e-3


def test_a_diffusers_pipeline_gives_stocks_waveform(models, load):
    folder, _ = models["stable_audio"]
    shared = {"num_inference_steps": 3, "guidance_scale": 2, "negative_prompt": "noise"}
    stock = diffusers.DiffusionPipeline.from_pretrained(folder)
    [expected] = stock("Rain", audio_end_in_s=0.05, generator=torch.Generator().manual_seed(3), **shared).audios
    omni = load(folder)
    [result] = omni.speak("Rain", seed=3, seconds=0.05, **shared)
    np.testing.assert_allclose(result.audio, expected, atol=1e-4)
    assert (result.audio.shape, result.sample_rate) == ((2, 400), 8000)
    with pytest.raises(InvalidRequestError, match="maximum possible length"):
        omni.speak("Rain", seconds=9)


def test_a_long_text_is_spoken_and_reported_sentence_by_sentence(vits, models):
    steps = []
    [result] = vits.speak(STORY, seed=1, voice="2", speed=2, on_progress=steps.append)
    expected, _ = stock_sounds(*models["vits"], SENTENCES[:4], 1, speaker_id=2, speaking_rate=2)
    np.testing.assert_allclose(result.audio, expected, atol=1e-4)
    pieces = [step.data["audio"] for step in steps if step.data]
    assert len(pieces) == 4
    np.testing.assert_array_equal(np.concatenate(pieces, axis=1), result.audio)


@pytest.mark.parametrize("name", ["vits", "speecht5"])
def test_the_bit_exact_waveform_is_the_same_on_both_devices(name, models):
    folder, settings = models[name]
    digests = []
    for platform in ("cpu", "sim"):
        with Omni(folder, platform=platform, bit_exact=True, **settings) as omni:
            digests.append([omni.speak("Hi", seed=seed)[0].digest for seed in (1, 2)])
    assert digests[0] == digests[1]
    assert digests[0][0] != digests[0][1]


def test_parity_passes_a_sound_device_and_names_a_faulty_op(models):
    recording = record(models["vits"][0], {"input": "Hello", "seed": 1})
    report = check(recording, platform="sim")
    assert report.verdict in ("identical", "rounding"), as_text(report)
    report = check(recording, platform="sim", sim_faults="last_tile")
    assert (report.verdict, report.causes[0].op) == ("differs", "conv1d"), as_text(report)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": " \n"}, "nothing that this model can speak"),
        ({"input": "a", "voice": "ann"}, "has no 'ann'; it has: 0, 1, 2"),
        ({"input": "a", "seconds": 3}, "seconds: this model has no use for it"),
        ({"input": "a", "n": 2}, "n"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(vits, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        vits.speak(fields)


def test_a_model_that_needs_a_speakers_vector_says_so(models):
    folder, settings = models["speecht5"]
    with pytest.raises(SetupError, match=r"give voices as NAME=FILE\.npy"):
        Omni(folder, platform="cpu", vocoder=settings["vocoder"])


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid 3.50 dollars for it, e.g. on Monday.", 'She asked: "Was that J. Smith?"', SENTENCES[0]],
        ["今天的天气很好，我们去公园散步吧。"] * 8,  # noqa: RUF001
    ],
)
def test_a_text_is_divided_only_at_the_ends_of_sentences(sentences):
    assert split_sentences((" " if sentences[0].isascii() else "").join(sentences)) == sentences


def test_no_word_of_an_endless_sentence_is_lost():
    pieces = split_sentences("and then, " * 500)
    assert " ".join(pieces) == ("and then, " * 500).strip()
    assert max(map(len, pieces)) <= 400


@pytest.mark.parametrize("rate", [16000, 22050, 44100])
@pytest.mark.parametrize("audio_format", ["wav", "mp3", "opus", "flac", "aac", "pcm"])
def test_a_file_has_the_pitch_and_the_length_of_its_sound(audio_format, rate):
    sound = np.tile(0.5 * np.sin(2 * np.pi * 440 * np.arange(rate, dtype=np.float32) / rate), (2, 1))
    raw = {"format": "s16le", "options": {"sample_rate": "24000"}} if audio_format == "pcm" else {}
    samples, own_rate = decoded(encode_audio(sound, rate, audio_format), **raw)
    assert len(samples) / own_rate == pytest.approx(1, abs=0.15 if audio_format in ("aac", "mp3") else 0.01)
    assert np.abs(np.fft.rfft(samples)).argmax() * own_rate / len(samples) == pytest.approx(440, abs=2)


def test_the_command_writes_the_sound(vits, models, tmp_path):
    done = omni_in_process("speak", models["vits"][0], "Hello", "--seed", 1, "-o", tmp_path / "a.flac")
    assert "seed 1" in done.stdout, done.stderr
    samples, _ = decoded((tmp_path / "a.flac").read_bytes())
    np.testing.assert_allclose(samples, vits.speak("Hello", seed=1)[0].audio[0], atol=1e-4)
    assert "end its name in one of" in omni_in_process("speak", "no/model", "Hello", "-o", tmp_path / "a.txt").stderr


@pytest.mark.parametrize("text", ["Hello", STORY])
@pytest.mark.parametrize("audio_format", ["wav", "flac"])
def test_openais_client_gets_the_sound(server, vits, text, audio_format):
    speech = server.client.audio.speech.with_raw_response
    response = speech.create(model="voice", input=text, voice="alloy", response_format=audio_format)
    [expected] = vits.speak(text, seed=int(response.headers["x-seed"]))
    np.testing.assert_allclose(decoded(response.content)[0], expected.audio[0], atol=1e-4)
    assert response.headers["content-type"] == f"audio/{audio_format}"
    assert "default" in response.headers["x-warnings"]


@pytest.mark.parametrize("audio_format", ["mp3", "opus", "pcm"])
def test_the_first_sentence_is_sent_before_the_second_is_made(server, audio_format):
    server.gate.is_open.clear()
    speech = server.client.audio.speech.with_streaming_response
    try:
        with speech.create(model="voice", input=STORY, voice="1", response_format=audio_format) as response:
            pieces = response.iter_bytes()
            first = next(pieces)
            server.gate.is_open.set()
            assert 500 < len(first) < len(b"".join(pieces))
    finally:
        server.gate.is_open.set()


def test_the_sound_may_come_in_events(server, vits):
    body = {"input": STORY, "seed": 2, "stream_format": "sse", "response_format": "wav"}
    lines = server.http.post("/v1/audio/speech", json=body).text.splitlines()
    *deltas, done = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    samples, _ = decoded(b"".join(base64.b64decode(each["audio"]) for each in deltas))
    np.testing.assert_allclose(samples, vits.speak(STORY, seed=2)[0].audio[0], atol=1e-4)
    assert (done["type"], done["seed"]) == ("speech.audio.done", 2)


@pytest.mark.parametrize(
    "fields", [{"voice": "ann"}, {"instructions": "Whisper"}, {"speed": 9}, {"response_format": "x"}]
)
def test_the_route_names_a_bad_field(server, fields):
    with pytest.raises(openai.BadRequestError) as refused:
        server.client.audio.speech.create(**{"model": "voice", "input": STORY, "voice": "0", **fields})
    assert refused.value.param == next(iter(fields))


def test_the_voice_assistant_answers_a_spoken_question_aloud(models, tmp_path):
    (tmp_path / "question.wav").write_bytes(audio_file(speak("What is the capital of France?")))
    example = Path(__file__).parents[2] / "examples/voice_assistant.py"
    with (
        AsyncOmni(WHISPER, platform="cpu") as ears,
        AsyncOmni(SMOL, platform="cpu") as chat,
        AsyncOmni(models["vits"][0], platform="cpu") as voice,
        ThreadServer(service_for({"ears": ears, "chat": chat, "voice": voice})) as server,
    ):
        environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
        command = [sys.executable, example, "question.wav", "answer.mp3"]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "capital of France" in printed.splitlines()[0]
    assert "France" in printed.splitlines()[1]
    samples, rate = decoded((tmp_path / "answer.mp3").read_bytes())
    assert (len(samples) / rate > 0.3, samples.std() > 0.1) == (True, True)


def test_a_sentence_that_the_vocabulary_lacks_is_reported(tmp_path):
    """MMS's tokenizer drops every character that is not of its language."""
    folder, _ = save_sound_model("vits", tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(
        json.dumps({sign: number for number, sign in enumerate("_ abcdefghilmnoprstuvwy")})
    )
    transformers.VitsTokenizer(folder / "vocab.json", pad_token="_", phonemize=False).save_pretrained(folder)
    with Omni(folder, platform="cpu") as omni:
        [result] = omni.speak(f"{STORY} 今天的天气很好。", seed=1)
    np.testing.assert_allclose(result.audio, stock_sounds(folder, {}, SENTENCES[:4], 1, speaker_id=0)[0], atol=1e-4)
    assert "is not spoken" in result.warnings[0]
