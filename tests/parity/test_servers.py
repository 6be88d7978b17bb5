"""A server as the candidate: our own, changed in ways that a port may be, and llama.cpp's."""

import json
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from omni_core import AsyncOmni, SetupError
from omni_core.admission.input_forms import as_list
from omni_parity.baseline import add_other_streams
from omni_parity.capture.stored.recording import save
from omni_parity.remote.client import KEY_VARIABLE, Server
from omni_parity.remote.procedure import check_server
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text
from omni_parity.target import Target
from parity.comparing import BUDGET, record
from support.gguf_file import save_gguf
from support.helpers import omni_in_process, wait_until
from support.serving import ThreadServer, service_for
from support.texts import edit_json, user

pytestmark = pytest.mark.xdist_group("parity/servers")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_SERVER = shutil.which("llama-server", path=Path(__file__).parents[2] / ".venv/llama/bin")
LLAMA_SERVER = LLAMA_SERVER or shutil.which("llama-server")
NO_SYSTEM_PROMPT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
NO_SYSTEM_PROMPT += "<|im_start|>assistant\n"


@contextmanager
def serving(model, server_settings=None, defaults=None, **settings):
    with AsyncOmni(model, platform="cpu", **settings) as omni:
        service = service_for({"m": omni}, **server_settings or {})
        if defaults:
            new_call = omni.engine.new_call
            omni.engine.new_call = lambda inputs, *rest: new_call([defaults | each for each in as_list(inputs)], *rest)
        with ThreadServer(service) as server:
            yield server.url


def against(recording, model, budget=None, **options):
    with serving(model, **options) as url:
        return check_server(Server(url), recording, budget or {})


def parts(report):
    return [(cause.kind, cause.part) for cause in report.causes]


@pytest.fixture(scope="module")
def replies(llama):
    greedy = {"messages": user("Name a river."), "temperature": 0, "max_tokens": 10}
    return record(llama, greedy, {"prompt": "The sea", "seed": 1, "temperature": 1, "max_tokens": 4})


def test_the_same_model_passes_and_the_report_says_what_cannot_be_seen(replies, llama):
    report = against(replies, llama)
    assert report.verdict == "rounding", as_text(report)
    assert report.summary.measures["kl"].worst < 1e-8
    assert report.summary.num_equal == 2
    assert [len(case.output.positions) for case in report.cases] in ([10, 4], [4, 10])
    for shown in (as_text(report), as_html(report)):
        assert "weights, modules and ops, which cannot be seen" in shown


def test_a_template_is_told_from_a_tokenizer_and_from_a_model(replies, llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "template"))
    template = folder / "chat_template.jinja"
    template.write_text("!" + template.read_text())
    report = against(replies, folder)
    assert parts(report) == [("setup", "template")], as_text(report)
    assert report.cases[0].setup[0].texts[1].startswith("!")
    assert report.summary.budget.is_within_budget

    folder = Path(shutil.copytree(llama, tmp_path / "tokenizer"))
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert parts(against(replies, folder)) == [("setup", "tokenizer")]
    assert parts(against(replies, llama, {"kl": 1e-7}, quantization="int4")) == [("precision", "budget")]


def test_a_vectors_pooling_is_told_from_its_tokenizer(bert, tmp_path):
    recording = record(bert, {"input": "A River runs"}, {"input": "The Sea is salty"})
    assert against(recording, bert).verdict == "rounding"

    folder = Path(shutil.copytree(bert, tmp_path / "pooling"))
    edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    report = against(recording, folder)
    assert parts(report) == [("setup", "pooling")], as_text(report)
    assert "the first token's" in report.causes[0].evidence

    folder = Path(shutil.copytree(bert, tmp_path / "tokenizer"))
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert parts(against(recording, folder)) == [("setup", "tokenizer")]


def test_a_noise_stream_is_told_from_a_model(tiny):
    request = {"prompt": "a cat", "seed": 0, "num_inference_steps": 2, "width": 16, "height": 16}
    with Target(str(tiny["sd"]), platform="cpu") as reference:
        recording = reference.record([(request, {})], BUDGET)
        other_stream = {"defaults": {"generator_device": "cuda-h100"}}
        assert against(recording, tiny["sd"]).summary.num_equal == 1
        asked_for_cpu = against(recording, tiny["sd"], **other_stream)
        add_other_streams(reference, recording)
    assert parts(asked_for_cpu) == [("noise", None)], as_text(asked_for_cpu)
    assert "with the noise stream cuda-h100" in against(recording, tiny["sd"], **other_stream).causes[0].evidence
    assert parts(against(recording, tiny["sd"], {"psnr": 80}, quantization="int4")) == [("precision", "budget")]


def test_the_command_sends_only_its_own_key(replies, llama, tmp_path, monkeypatch):
    save(replies, tmp_path / "recording", BUDGET)
    with serving(llama, {"api_key": "secret"}) as url:
        command = ["parity", "check", tmp_path / "recording", "--on", f"{url}/v1", "--json", tmp_path / "a.json"]
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        refused = omni_in_process(*command)
        assert (refused.returncode, KEY_VARIABLE in refused.stderr) == (2, True)
        monkeypatch.setenv(KEY_VARIABLE, "secret")
        assert omni_in_process(*command).returncode == 0
        assert "cannot be applied to a server" in omni_in_process(*command, "--quantization", "int8").stderr
    assert "secret" not in (tmp_path / "a.json").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["summary"]["candidate"]["served model"] == "m"


@pytest.mark.parametrize(
    "target", ["http://a:b@127.0.0.1", "http://127.0.0.1?key=a", "http://127.0.0.1,a=b", "http://"]
)
def test_a_url_with_more_than_an_address_is_refused(target):
    with pytest.raises(SetupError, match="a server is written"):
        Server(target)


@contextmanager
def llama_server(*flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True

    command = [LLAMA_SERVER, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--ctx-size", "512", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_ready)
            yield Server(url)
        finally:
            process.kill()


@pytest.mark.skipif(not LLAMA_SERVER, reason="llama.cpp is not installed")
def test_llama_cpp_passes_in_float32_and_not_in_four_bits_or_with_another_template(tmp_path):
    prompts = ["Why is the sky blue?", "请描述一下灯塔。"]
    recording = record(SMOL, *({"messages": user(text), "temperature": 0, "max_tokens": 6} for text in prompts))
    files = {name: save_gguf(SMOL, tmp_path / f"{name}.gguf", name) for name in ("F32", "Q4_0")}
    (tmp_path / "template").write_text(NO_SYSTEM_PROMPT)

    def checked(name, *flags):
        with llama_server("--model", files[name], *flags) as server:
            return check_server(server, recording, {"kl": 0.003})

    report = checked("F32")
    assert (report.verdict, report.summary.num_equal) == ("rounding", 2), as_text(report)
    assert parts(checked("Q4_0")) == [("precision", "budget")]
    assert parts(checked("F32", "--chat-template-file", tmp_path / "template")) == [("setup", "template")]
    for path in files.values():
        path.unlink()
