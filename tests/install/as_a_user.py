"""Runs each command, each sampler and the README's examples with only what a plain install has. See `run.py`."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
import time
import traceback
import urllib.request
import wave
from contextlib import contextmanager
from pathlib import Path

import av
import diffusers
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import omni_core
import omni_diffusers
import omni_transformers

README = Path(sys.argv[1]).read_text()
SAMPLERS = {
    "euler": "EulerDiscreteScheduler",
    "euler_a": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpmpp_2m": "DPMSolverMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
}
commands_run = set()


def omni(line):
    arguments = shlex.split(line)
    commands_run.add(arguments[0])
    done = subprocess.run(["omni", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"omni {line} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def serving(line):
    """Yields a function that posts to the server."""
    commands_run.add("serve")
    with subprocess.Popen(["omni", *shlex.split(line), "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def post(path, body, kind="application/json"):
                request = urllib.request.Request(address + path, body.encode(), {"Content-Type": kind})
                with opener.open(request, timeout=300) as response:
                    return response.read()

            yield post
        finally:
            server.terminate()
    assert server.returncode == 0


def check_that_this_is_a_plain_install():
    assert Path(omni_core.__file__).is_relative_to(sys.prefix)
    assert [name for name in ("torchsde", "scipy", "ray", "pytest") if importlib.util.find_spec(name)] == []
    for model in (*omni_diffusers.omni_tiny_models(), *omni_transformers.omni_tiny_models()):
        model.save(Path(model.name))


def check_each_sampler_against_stock():
    fields = {"prompt": "a cat", "num_inference_steps": 4}
    stock = diffusers.DiffusionPipeline.from_pretrained("stable_diffusion")
    stock.set_progress_bar_config(disable=True)
    config = stock.scheduler.config
    with omni_core.Omni("stable_diffusion") as engine:
        [refused] = engine.generate([{**fields, "sampler": "unknown"}], on_error="return")
        offered = str(refused.error).rpartition(": ")[2].split(", ")
        assert set(offered) >= set(SAMPLERS), offered
        for sampler in offered:
            [result] = engine.generate([fields], seed=0, sampler=sampler)
            stock.scheduler = getattr(diffusers, SAMPLERS.get(sampler, sampler)).from_config(config)
            expected = stock(**fields, generator=torch.manual_seed(0)).images[0]
            gap = np.abs(np.asarray(result.images[0], int) - np.asarray(expected)).max()
            assert gap <= 1, f"{sampler} is {gap} grey levels from stock"


def check_a_lora():
    name = "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_v"
    weights = {f"{name}.lora_A.weight": torch.randn(2, 64), f"{name}.lora_B.weight": torch.randn(64, 2)}
    save_file(weights, "style.safetensors")
    with omni_core.Omni("stable_diffusion", lora_modules={"style": "style.safetensors"}) as engine:
        plain, styled = engine.generate([{}, {"lora": "style"}], prompt="a cat", seed=0, num_inference_steps=2)
    assert plain.images[0].tobytes() != styled.images[0].tobytes()


def check_the_readme():
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
    lines = [line for kind, text in blocks if kind == "sh" for line in text.splitlines() if line.startswith("omni ")]
    assert len(lines) >= 5
    for line in (line.removeprefix("omni ") for line in lines):
        if line.startswith("serve"):
            with serving(line) as post:
                body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
                assert json.loads(post("/v1/chat/completions", json.dumps(body)))["choices"][0]["message"]["content"]
        else:
            assert omni(line).strip()
    scripts = [text for kind, text in blocks if kind == "python"]
    assert scripts
    for script in scripts:
        Path("out.png").unlink()
        exec(script, {})
        assert Image.open("out.png").size == (32, 32)


def check_the_digest_that_the_readme_shows():
    line, shown = re.search(r"^\$ omni (.*--platform cpu)\n(.*)", README, re.MULTILINE).groups()
    assert omni(line).strip() == shown


def check_the_other_commands():
    Path("texts.csv").write_text("id,text\n7,a cat\n")
    assert len(json.loads(omni("embed embedding texts.csv"))["embedding"]) == 64
    assert "score" in json.loads(omni("rerank rerank texts.csv --query cats"))
    assert len(json.loads(omni("classify classify texts.csv"))["probs"]) == 3
    with wave.open("silence.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    assert json.loads(omni("transcribe transcription silence.wav --format verbose_json"))["duration"] == 0.5
    assert omni("""chat vision --prompt a --image out.png --structured-outputs '{"choice": ["yes"]}'""") == "yes\n"
    assert json.loads(omni("run 'picture classification' out.png"))["output"][0]["label"].startswith("LABEL_")
    omni("speak speech Hello -o hello.mp3")
    with av.open("hello.mp3") as sound:
        assert sound.duration > 0
    omni("embed embedding texts.csv --bit-exact -o exact.jsonl")
    assert "the bits match" in omni("verify exact.jsonl")
    assert re.search(r"(\d+) of \1 checks pass", omni("conformance --platform cpu"))
    omni("parity record ddpm --on cpu --steps 2 -o ddpm.parity")
    omni("parity check ddpm.parity --on cpu --json report.json")
    assert json.loads(Path("report.json").read_text())["verdict"] == "identical"
    with serving("serve wan") as post:
        form = "prompt=a+cat&size=16x16&num_frames=5&num_inference_steps=2"
        Path("video.mp4").write_bytes(post("/v1/videos/sync", form, "application/x-www-form-urlencoded"))
    with av.open("video.mp4") as video:
        assert len(list(video.decode(video=0))) == 5


def check_that_every_command_was_run():
    listed = re.findall(r"^  (\w+) ", omni("--help").partition("Commands:")[2], re.MULTILINE)
    assert set(listed) == commands_run - {"--help"}


def main():
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    failed = 0
    for check in checks:
        started = time.monotonic()
        try:
            check()
        except Exception:
            traceback.print_exc()
            failed += 1
        print(f"{check.__name__}: {time.monotonic() - started:.0f} s", flush=True)
    print(f"install: {len(checks) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
