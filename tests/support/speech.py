"""Synthetic speech, audio files, and stock Whisper as the oracle."""

import io
import shutil
import subprocess

import av
import numpy as np
import pytest
import torch
import transformers

WHISPER = "openai/whisper-tiny"
RATE = 16000
SENTENCES = [
    "The river runs cold under the old bridge.",
    "My sister bought a red bicycle on Tuesday morning.",
    "Please close the window before the rain begins.",
    "We will meet at the station at seven in the evening.",
    "A good breakfast has bread, fruit and a cup of tea.",
    "The children are playing football in the garden.",
    "He forgot his keys, and had to wait outside for an hour.",
    "Next year they want to travel to the mountains.",
]


def speak(text, voice="en-us"):
    """The samples of a text, as espeak-ng says it."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    wav = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True)
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(wav.stdout)) as container:
        frames = [made for frame in [*container.decode(audio=0), None] for made in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def audio_file(samples, container="wav", codec="pcm_f32le", rate=RATE, layout="mono"):
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = RATE
    frame.pts = 0
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def silent_flac(rate, num_frames, channels=1, frame_size=65535, stated_samples=None):
    """A valid FLAC file of about 15 bytes a frame, whose header may state another length."""
    form = rate << 44 | (channels - 1) << 41 | 15 << 36 | (stated_samples or num_frames * frame_size)
    parts = [b"fLaC\x80\0\0\x22", 2 * frame_size.to_bytes(2), bytes(6), form.to_bytes(8), bytes(16)]
    for index in range(num_frames):
        number = chr(index).encode(errors="surrogatepass")
        header = bytes([0xFF, 0xF8, 0x70, (channels - 1) << 4 | 8]) + number + (frame_size - 1).to_bytes(2)
        parts.append(_with_crc(_with_crc(header, 0x107) + bytes(3 * channels), 0x18005))
    return b"".join(parts)


def _with_crc(data, polynomial):
    """The data, followed by its remainder in a division of polynomials over one bit."""
    width = polynomial.bit_length() - 1
    remainder = int.from_bytes(data) << width
    while remainder.bit_length() > width:
        remainder ^= polynomial << (remainder.bit_length() - width - 1)
    return data + remainder.to_bytes(width // 8)


def tone(seconds, pitch=9000):
    """A rising tone, for a tiny model."""
    return np.sin(np.arange(int(seconds * RATE), dtype=np.float32) ** 2 / pitch)


class StockWhisper:
    def __init__(self, model):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def text_tokens(self, samples, **options):
        """The tokens of `generate`, without its timestamps."""
        whole = {"truncation": False, "padding": "longest"} if len(samples) > self.extractor.n_samples else {}
        inputs = self.extractor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        [tokens] = self.model.generate(**inputs, task="transcribe", return_timestamps=bool(whole), **options)
        return self.without_special(tokens.tolist())

    def text(self, samples, **options):
        return self.tokenizer.decode(self.text_tokens(samples, **options)).strip()

    def without_special(self, tokens):
        return [token for token in tokens if token < self.model.generation_config.eos_token_id]
