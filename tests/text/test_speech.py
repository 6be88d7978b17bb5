"""Speech to text, against stock Whisper."""

import io
import json
import re
import shutil
import struct
import wave

import numpy as np
import pytest
import torch

from omni_core import Engine, InvalidRequestError, Omni, QueueFullError, SetupError
from omni_io import format_transcript, read_samples
from omni_transformers.tiny import save_whisper
from support.helpers import omni as command
from support.mutations import capped, mutations, results_of
from support.speech import RATE, SENTENCES, WHISPER, StockWhisper, audio_file, silent_flac, speak, tone

pytestmark = pytest.mark.xdist_group("speech")


@pytest.fixture(scope="module")
def whisper():
    with Omni(WHISPER, platform="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def stock():
    return StockWhisper(WHISPER)


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


def test_short_and_two_minute_recordings_in_one_batch_give_stocks_transcripts(whisper, stock):
    long = speak(" ".join(SENTENCES * 5))[: 121 * RATE]
    recordings = [speak(SENTENCES[0]), long, speak("Guten Morgen, das Wetter ist heute sehr schön.", "de")]
    results = whisper.transcribe(recordings)
    assert [result.text for result in results] == [stock.text(samples) for samples in recordings]
    assert "bridge" in results[0].text
    assert results[1].data["duration"] == 121

    segments = results[1].data["segments"]
    times = [time for segment in segments for time in (segment["start"], segment["end"])]
    assert times == sorted(times)
    assert 110 < times[-1] <= 121
    cues = format_transcript(results[1], "srt").split("\n\n")[:-1]
    assert len(cues) == len(segments)
    assert re.fullmatch(rf"{len(cues)}\n00:0[12]:\d\d,\d{{3}} --> 00:0[12]:\d\d,\d{{3}}\n\S.*", cues[-1])


@pytest.mark.slow
def test_the_real_model_on_sim(stock):
    samples = speak(" ".join(SENTENCES * 5))[: 121 * RATE]
    with Omni(WHISPER, platform="sim") as omni:
        assert omni.transcribe(samples)[0].text == stock.text(samples)


def test_silence_hum_and_noise_give_no_text_and_speech_beside_them_is_kept(whisper, stock):
    noise = np.random.default_rng(0).normal(0, 0.01, 4 * RATE)
    hum = 0.3 * np.sin(np.arange(4 * RATE) / 6)
    silent = [np.zeros(3 * RATE), noise, hum, {"audio": noise / 10, "language": "de", "prompt": "Hallo"}]
    german = speak("Guten Morgen, das Wetter ist heute sehr schön.", "de")
    quiet = speak(SENTENCES[0]) / 1000
    *results, late, faint = whisper.transcribe([*silent, np.pad(german, (31 * RATE, 0)), quiet])
    assert [(result.text, result.data["segments"], result.warnings) for result in results] == [("", [], [])] * 4
    assert (late.text[:12], late.data["language"]) == ("Guten Morgen", "german")
    assert faint.text == stock.text(quiet) != ""


def test_dense_speech_is_written_whole_and_a_loop_is_removed(tmp_path):
    stock = StockWhisper(WHISPER)
    stock.model.config.max_target_positions = 150
    positions = stock.model.model.decoder.embed_positions
    positions.weight.data = positions.weight.data[:150]
    for part in (stock.model, stock.extractor, stock.tokenizer):
        part.save_pretrained(tmp_path)
    long_prompt = " ".join(SENTENCES[::-1])  # it leaves room for too few tokens
    dense = {"audio": speak(" ".join(SENTENCES))[: 29 * RATE], "prompt": long_prompt}
    loop = {"audio": speak("yes, " * 12), "timestamps": True, "prompt": "Well. " * 30}
    with Omni(tmp_path, platform="cpu") as omni:
        whole, looped = omni.transcribe([dense, loop])
    assert re.search("bridge.*window.*garden.*mountains", whole.text)
    assert whole.finish_reason == "stop"
    assert 1 <= looped.text.lower().count("yes") <= 12
    assert looped.finish_reason == "length"
    assert "began to repeat itself" in looped.warnings[-1]


def test_a_cut_transcript_and_a_cut_prompt_are_reported(tiny_whisper):
    with Omni(tiny_whisper, platform="cpu") as omni:
        prompts = ["x" * 10**5 + "hello world", "yhello world"]
        plain, *prompted = omni.transcribe([tone(0.5), *({"audio": tone(1), "prompt": text} for text in prompts)])
    assert prompted[0].token_ids == prompted[1].token_ids
    assert "the last 11 tokens of the prompt" in prompted[0].warnings[0]
    for form in ("json", "verbose_json"):
        reply = format_transcript(plain, form)
        assert reply["finish_reason"] == "length"
        assert "limit of 24 tokens" in reply["warnings"][0]


def test_common_formats(whisper):
    samples = speak(SENTENCES[2])
    forms = [("wav", "pcm_s16le", 44100, "stereo"), ("mp3", "mp3", 22050), ("flac", "flac"), ("ipod", "aac", 48000)]
    files = [audio_file(samples, *form) for form in [*forms, ("webm", "libopus", 48000)]]
    for result in whisper.transcribe(files, language="en-US"):
        assert re.search("close (the|that) window", result.text.lower())
        assert result.data["duration"] == pytest.approx(len(samples) / RATE, abs=0.15)


def test_a_tag_that_is_not_utf8_does_no_harm():
    plain = audio_file(tone(0.5))
    assert b"Lavf" in plain  # the name of the encoder
    samples, _ = read_samples(plain.replace(b"Lavf", b"L\xe4v\xff"), RATE, max_seconds=1)
    np.testing.assert_array_equal(samples, read_samples(plain, RATE, max_seconds=1)[0])


@pytest.mark.parametrize("profile", [None, "ascend"])
def test_options_alone_and_in_a_batch_that_is_larger_than_its_slots(tiny_whisper, profile):
    stock = StockWhisper(tiny_whisper)
    prompt_ids = torch.tensor([stock.model.generation_config.prev_sot_token_id, *stock.tokenizer.encode(" ab")])
    cases = [
        (tone(0.5), {}, {}),
        (tone(1), {"language": "german"}, {"language": "de"}),
        (tone(0.9, 700), {"prompt": "ab"}, {"prompt_ids": prompt_ids}),
        (tone(3.3), {}, {}),
        (tone(2.5, 300), {"language": "en", "prompt": "ab"}, {"language": "en", "prompt_ids": prompt_ids}),
    ]
    expected = [stock.text_tokens(samples, **options) for samples, _, options in cases]
    assert len(set(map(tuple, expected))) == len(cases)
    device = {"platform": "sim", "sim_profile": profile} if profile else {"platform": "cpu"}
    with Omni(tiny_whisper, max_num_seqs=3, **device) as omni:
        requests = [{"audio": samples, **fields} for samples, fields, _ in cases]
        for results in (omni.transcribe(requests), [omni.transcribe(request)[0] for request in requests]):
            assert [stock.without_special(result.token_ids) for result in results] == expected
        sampled = [omni.transcribe(tone(1), temperature=1, seed=seed)[0].token_ids for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_whispers_steps_are_graphs_and_only_tokens_leave_the_device(tiny_whisper):
    request = {"audio": tone(3.3), "temperature": 1, "seed": 1}
    with Omni(tiny_whisper, platform="cpu", enforce_eager=True) as omni:
        [expected] = omni.transcribe(request)
    with Omni(tiny_whisper, platform="sim", max_num_seqs=2) as omni:
        torch.sim.reset_counters()
        [result] = omni.transcribe(request)
    counters = torch.sim.counters()
    assert result.token_ids == expected.token_ids
    assert counters.graph_launches >= len(result.token_ids) - len(result.data["segments"])
    assert counters.graph_captures == 0
    assert counters.to_host.bytes <= 16 * counters.syncs["event"]
    assert result.fast_paths["decoding graphs"] == "on"


def wav_file(samples, rate=RATE):
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        output.writeframes((samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def test_recordings_that_were_joined_or_have_a_bad_packet(tiny_whisper):
    mp3 = audio_file(tone(1), "mp3", "mp3", 44100, "stereo")
    aac = [audio_file(tone(1), "adts", "aac", *form) for form in [(44100, "stereo"), (44100, "mono")]]
    files = [mp3 + audio_file(tone(1), "mp3", "mp3", 48000), aac[0] + aac[1], mp3 + mp3, mp3 + mp3 + bytes(3000)]
    with Omni(tiny_whisper, platform="cpu") as omni:
        results = omni.transcribe(files)
    assert [result.data["duration"] for result in results] == pytest.approx([2] * 4, abs=0.2)
    assert ["may have gaps" in " ".join(result.warnings) for result in results] == [True, False, True, True]


@pytest.mark.parametrize(
    "form", [("wav", "pcm_s16le"), ("mp3", "mp3"), ("flac", "flac"), ("ipod", "aac"), ("webm", "libopus")]
)
def test_a_damaged_recording_gives_bounded_samples_or_a_refusal(form):
    files = mutations(audio_file(tone(0.5), *form), 100)
    lengths = results_of(lambda file: len(read_samples(file, RATE, max_seconds=2)[0]), files)
    assert 0 < min(lengths) <= max(lengths) <= 2 * RATE


def test_small_files_that_would_be_costly_to_decode_are_refused():
    m4a = bytearray(audio_file(tone(0.5), "ipod", "aac"))
    for box, offset, values in [(b"stsz", 8, [1, 10**7]), (b"stsc", 16, [10**7]), (b"stts", 12, [10**7])]:
        struct.pack_into(f">{len(values)}I", m4a, m4a.rindex(box) + offset, *values)
    two_rates = audio_file(tone(0.01), "adts", "aac", 96000) + audio_file(tone(0.01), "adts", "aac", 88200)
    cases = [
        (silent_flac(655350, 500, channels=8, stated_samples=9), "too many samples"),
        (two_rates * 200, "changes of format"),
        (wav_file(np.zeros((9, 1)), rate=30_000_001), "its rate"),
        (m4a, "damaged, or is not"),
    ]
    for file, cause in cases:
        with capped(), pytest.raises(InvalidRequestError, match=cause):
            read_samples(file, RATE, max_seconds=60)
    assert len(read_samples(silent_flac(48000, 43, channels=2), RATE, max_seconds=60)[0]) == 43 * 65535 // 3


def test_a_recording_counts_against_the_queue_with_its_true_length(tiny_whisper):
    understated = {
        "audio": silent_flac(8000, 10, stated_samples=8000)
    }  # 82 s, which take 10 MiB to decode and keep 2.5
    with Engine(tiny_whisper, platform="cpu", max_waiting_queue_bytes="14MiB") as engine:
        engine.add(understated)
        engine.add(understated)
        with pytest.raises(QueueFullError):
            engine.add(understated)


@pytest.mark.parametrize("num_channels", [9, 32])
def test_many_channels_give_their_mean(num_channels):
    tracks = np.random.default_rng(0).uniform(-0.9, 0.9, (8000, num_channels))
    samples, _ = read_samples(wav_file(tracks), RATE, 10)
    np.testing.assert_allclose(samples, tracks.mean(axis=1), atol=1e-4)


@pytest.mark.parametrize(("file", "task"), [("generation_config.json", "translate"), ("config.json", "transcribe")])
def test_forced_decoder_ids_set_the_language_and_the_task(file, task, tiny_whisper, tmp_path):
    folder = shutil.copytree(tiny_whisper, tmp_path / "model")
    stored = json.loads((folder / "generation_config.json").read_text())
    stored["task_to_id"]["translate"] = stored["prev_sot_token_id"]  # the tiny model has no token of its own for it
    texts = []
    for token in stored["lang_to_id"].values():
        (folder / "generation_config.json").write_text(json.dumps(stored))
        forced = {"forced_decoder_ids": [[1, token], [2, stored["task_to_id"][task]]]}
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | forced))
        stock = StockWhisper(folder)
        features = stock.extractor(tone(1), sampling_rate=RATE, return_tensors="pt")
        with Omni(folder, platform="cpu") as omni:
            for fields in ({}, {"language": "en"}):
                # Later on, the random model writes timestamps that nobody asked for, at which stock starts again.
                texts.append(omni.transcribe(tone(1), **fields)[0].token_ids[:8])
                assert texts[-1] == stock.without_special(stock.model.generate(**features, **fields)[0].tolist())[:8]
    assert texts[0] != texts[2]


def test_what_is_refused(tiny_whisper, tmp_path):
    (tmp_path / "a.wav").write_bytes(audio_file(tone(1)))
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/a.wav'\n".encode()
    cases = [
        ({"audio": b"not audio"}, "damaged, or is not WAV"),
        ({"audio": playlist}, "damaged, or is not WAV"),
        ({"audio": tmp_path / "missing.wav"}, "cannot read"),
        ({"audio": audio_file(tone(3))}, "max_audio_seconds"),
        ({"audio": wav_file(np.zeros((30, 1)), rate=16)}, "its rate is 16 Hz"),
        ({"audio": np.zeros(0, np.float32)}, "empty"),
        ({"audio": np.zeros((2, 9), np.float32)}, "one channel"),
        ({"audio": np.full(9, np.nan)}, "NaN"),
        ({"audio": tone(1), "language": "klingon"}, "it has: de, en|it has: en, de"),
    ]
    with Omni(tiny_whisper, max_audio_seconds=2) as omni:
        for request, cause in cases:
            with pytest.raises(InvalidRequestError, match=cause):
                omni.transcribe(request)
        assert omni.transcribe(np.zeros(1, np.float32))[0].error is None
    with pytest.raises(SetupError, match="bit_exact does not cover speech"):
        Omni(tiny_whisper, bit_exact=True)


def test_the_command_takes_its_format_from_the_suffix(tiny_whisper, tmp_path):
    (tmp_path / "a.wav").write_bytes(audio_file(tone(2)))
    done = command("transcribe", tiny_whisper, tmp_path / "a.wav", "-o", tmp_path / "a.json", "--language", "de")
    assert done.returncode == 0, done.stderr
    written = json.loads((tmp_path / "a.json").read_text())
    assert (written["language"], written["duration"]) == ("german", 2)
    assert written["text"] == StockWhisper(tiny_whisper).text(tone(2), language="de")
