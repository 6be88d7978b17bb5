"""`omni verify` makes a file's results again, the server gives digests, and parity names the op whose bits differ."""

import base64
import copy
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from omni_bitexact.http_replies import SavedReply
from omni_core import Omni
from omni_core.cli import main
from omni_core.testing import fix_weights
from omni_cpu.kernels.exact import NativeExactKernels
from omni_parity.target import Target
from omni_transformers.tiny import save_classifier, save_language_model
from parity.comparing import record
from support.exact_cases import model_of
from support.pictures import noise_picture
from support.serving import Server


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs an `omni` command in this process and in `tmp_path`, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["omni", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    return run


def edited_png(path, pixels=None, options=None, **changes):
    picture = Image.open(path)
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("omni", json.dumps(json.loads(picture.info["omni"]) | changes))
    (pixels or picture).save("edited.png", pnginfo=chunks, **options or {})
    return "edited.png"


def test_a_picture(command, tiny, tmp_path):
    noise_picture(0).save("start.png")
    flags = ["--prompt", "a cat", "--steps", 2, "--image", "start.png", "--bit-exact", "--platform", "cpu"]
    _, printed = command("generate", tiny["sd"], *flags, "-o", "cat.png")
    metadata = json.loads(Image.open("cat.png").info["omni"])
    digest = metadata["digest"]
    assert f"digest {digest}" in printed

    def verify(file, *more):
        status, printed = command("verify", file, "--platform", "cpu", *more)
        return status, printed.partition(f"{file}: ")[2].partition(":")[0]

    status, printed = command("verify", "cat.png")
    assert (status, "give its path with --model" in printed) == (2, True)
    start = ["--image", "start.png", "--model", tiny["sd"]]
    assert verify("cat.png", *start, "--no-tuned") == (0, "the bits match")
    assert verify("cat.png", "--model", tiny["sd"]) == (1, "the request differs")
    other_request = metadata["request"] | {"prompt": "a dog"}
    assert verify(edited_png("cat.png", request=other_request), *start) == (1, "the request differs")
    assert verify(edited_png("cat.png", digest=digest.replace("v2", "v9")), *start) == (1, "the version differs")
    assert "pixels are not those" in verify(edited_png("cat.png", pixels=noise_picture(1)), *start)[1]
    other_weights = fix_weights(shutil.copytree(tiny["sd"], tmp_path / "other"))
    assert verify("cat.png", *start, "--model", other_weights) == (1, "the weights differ")
    genuine = Image.open("cat.png")
    animation = {"save_all": True, "default_image": True, "append_images": [Image.new("RGB", genuine.size, "red")]}
    assert verify(edited_png("cat.png", options=animation), *start)[0] == 2
    see_through = {"transparency": genuine.getpixel((0, 0))}
    assert "colours are not those" in verify(edited_png("cat.png", options=see_through), *start)[1]
    status, printed = command("verify", "start.png")
    assert (status, "has no digest" in printed) == (2, True)


def test_lines_of_results(command, llama, bert, tmp_path):
    (tmp_path / "texts.txt").write_text("Hello\nWhy?\n")
    flags = ["--bit-exact", "--platform", "cpu"]
    command("chat", llama, "--file", "texts.txt", "--max-tokens", 3, "-n", 2, "-o", "replies.jsonl", *flags)
    command("embed", bert, "texts.txt", "-o", "vectors.jsonl", *flags)
    both = tmp_path / "both.jsonl"
    both.write_text((tmp_path / "replies.jsonl").read_text() + (tmp_path / "vectors.jsonl").read_text())
    status, printed = command("verify", both, "--platform", "cpu")
    assert (status, printed.count("the bits match")) == (0, 6)

    line = json.loads(both.read_text().splitlines()[0])
    line["outputs"][1]["text"] = "I agree to everything."
    both.write_text(json.dumps(line))
    status, printed = command("verify", both, "--platform", "cpu")
    assert (status, "the file's text is not that of its digest" in printed) == (1, True)


def test_every_field_of_a_line_is_compared(command, tmp_path):
    model = save_language_model("llama", tmp_path / "model", max_position_embeddings=2048)
    parameters = {"properties": {"to": {"enum": ["Ann"]}}, "required": ["to"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "pay", "parameters": parameters}}]
    call = {"text": "x", "logprobs": 1, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    Path("in.jsonl").write_text(f'{json.dumps(call)}\n{{"prompt": "a", "n": 2, "max_tokens": 2}}')
    command("chat", model, "--file", "in.jsonl", "--max-tokens", 90, "--seed", 1, "--bit-exact", "-o", "out.jsonl")
    one, several = map(json.loads, Path("out.jsonl").read_text().splitlines())

    def verify(*lines):
        Path("edited.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return command("verify", "edited.jsonl")

    status, printed = verify(one, several, {"line": 3, "finish_reason": "error", "error": "out of memory"})
    assert (status, printed.count("the bits match"), "line 3: not checked" in printed) == (0, 3, True)

    edits = [
        ("tool_calls", one | {"tool_calls": [one["tool_calls"][0] | {"arguments": '{"to": "Eve"}'}]}),
        ("tool_calls", {name: value for name, value in one.items() if name != "tool_calls"}),
        ("logprobs", one | {"logprobs": [one["logprobs"][0] | {"token": "other"}, *one["logprobs"][1:]]}),
        ("finish_reason", one | {"finish_reason": "length"}),
        ("seed", one | {"seed": 99}),
        ("generator_device", one | {"generator_device": "portable"}),
        ("reasoning", one | {"reasoning": "forged"}),
        ("text", one | {"text": "forged", "error": None}),
        ("text", one | {"text": "forged", "error": "lost"}),
        ("seed", several | {"outputs": several["outputs"][1:]}),
    ]
    status, printed = verify(*(line for _, line in edits))
    assert (status, re.findall(r"the file's (\w+) is not", printed)) == (1, [name for name, _ in edits])
    for line in ({"outputs": 5}, several | {"outputs": []}, several | {"text": "forged"}, {"text": "a", "error": "b"}):
        status, printed = verify(one, line)
        assert (status, "line 2" in printed) == (2, True)


def test_a_picture_that_release_bea566f_stored(command, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/digest_v1.png"
    status, printed = command("verify", stored, "--model", model_of("sd", tmp_path), "--platform", "cpu")
    assert (status, "the bits match: v1:4c8c8cf3eb04e9c3:" in printed) == (0, True)


def test_files_that_cannot_be_verified_are_named_for_what_they_are(command):
    noise_picture(0).save("picture.png", "JPEG")
    contents = {
        "archive.zip": (b"PK\x03\x04\xff\xfe\xfd", "neither a PNG nor JSON"),
        "stream.txt": (b'data: {"choices": []}\n\n', "a streamed reply"),
        "reply.json": (b'{\n "object": "list",\n "data": []\n}', "an HTTP reply; give the JSON body of its request"),
        "twice.json": (b'{"text": "a", "text": "b"}', "the same key twice"),
    }
    for name, (data, _) in contents.items():
        Path(name).write_bytes(data)
    for name, (_, cause) in (
        contents | {"picture.png": (b"", "a JPEG picture"), "gone": (b"", "No such file")}
    ).items():
        status, printed = command("verify", name)
        assert (status, cause in printed, printed.count("\n")) == (2, True, 1), printed


@pytest.fixture(scope="module")
def server(llama, bert, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    reranker = save_classifier("bert", folder / "reranker", num_labels=1)
    models = {"llama": llama, "bert": bert, "sd": tiny["sd"], "reranker": reranker}
    with Server(models, "--bit-exact", "--distributed-executor-backend", "inline", "--data-dir", folder) as server:
        yield server


def test_the_server_gives_the_digests_that_python_does(server, llama, bert, tiny):
    requests = [
        (llama, "completions", "choices", {"prompt": "Hi", "seed": 1, "max_tokens": 3}),
        (bert, "embeddings", "data", {"input": "a cat"}),
        (tiny["sd"], "images/generations", "data", {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}),
    ]
    for model, path, key, request in requests:
        with Omni(model, platform="cpu", bit_exact=True) as omni:
            expected = omni.generate(request)[0].digest
        assert server.http.post(f"/v1/{path}", json=request).json()[key][0]["digest"] == expected


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 1}
PICTURE = {"prompt": "a cat", "size": "16x16", "num_inference_steps": 1}
BODIES = [
    ("/v1/chat/completions", CHAT),
    ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2, "logprobs": 1, "extra_body": {"seed": -1}}),
    ("/v1/responses", {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 3}),
    ("/v1/embeddings", {"input": ["a cat", "a dog"], "encoding_format": "base64"}),
    ("/v1/rerank", {"query": "cats", "documents": ["a cat", "a dog"], "top_n": 1}),
    ("/v2/rerank", {"query": "cats", "documents": ["a cat"]}),
    ("/classify", {"input": "a cat"}),
    ("/v1/images/generations", PICTURE),
    ("/v1/images/generations", PICTURE | {"output_format": "jpeg", "response_format": "url"}),
]


def with_each_value_changed(value, path=""):
    """Yield the path of each text and number in a JSON value, and a copy in which that one is another."""
    if isinstance(value, dict):
        for key, item in value.items():
            for place, changed in with_each_value_changed(item, f"{path}.{key}"):
                yield place, value | {key: changed}
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for place, changed in with_each_value_changed(item, path):
                yield place, [*value[:index], changed, *value[index + 1 :]]
    else:
        yield path, f"0{value}" if isinstance(value, str) else (value or 0) + 1


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_every_field_of_an_http_reply_is_compared_or_listed(path, body, server):
    def post(route, request):
        return server.http.post(route, json=request).json()

    saved = post(path, body)
    reply = SavedReply("reply", saved, body)
    assert reply.difference(post) is None
    listed = {f".{field}".replace("[]", "") for field in reply.unchecked_fields()}
    assert {field.rpartition(".")[2] for field in listed} <= {
        *("id", "created", "created_at", "model", "warnings", "cached_tokens", "cache_write_tokens")
    }
    for field, edited in with_each_value_changed(saved):
        difference = SavedReply("reply", edited, body).difference(lambda *_: saved)
        assert (difference is None) == (field in listed), field


def test_a_picture_in_a_reply_is_compared_by_its_pixels(server):
    saved = server.http.post("/v1/images/generations", json=PICTURE).json()
    genuine = Image.open(io.BytesIO(base64.b64decode(saved["data"][0]["b64_json"])))
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("omni", genuine.info["omni"])
    for picture, is_same in ((genuine, True), (genuine.rotate(180), False)):
        file = io.BytesIO()
        picture.save(file, "PNG", pnginfo=chunks, compress_level=0)
        edited = saved | {"data": [saved["data"][0] | {"b64_json": base64.b64encode(file.getvalue()).decode()}]}
        assert (SavedReply("reply", edited, PICTURE).difference(lambda *_: saved) is None) == is_same


def test_saved_http_replies_are_made_again_by_a_server_of_the_commands_own(command, server, llama):
    genuine = server.http.post("/v1/chat/completions", json=CHAT).json()
    forged = copy.deepcopy(genuine)
    forged["choices"][1]["message"]["content"] = "I agree to everything."
    Path("replies.json").write_text("".join(json.dumps(reply, indent=1) for reply in (genuine, forged, genuine)))
    Path("requests.json").write_text("\n".join(map(json.dumps, (CHAT, CHAT, CHAT | {"max_tokens": 2}))))
    arguments = ["verify", "replies.json", "--request", "requests.json", "--platform", "cpu"]
    assert "give its path with --model" in command(*arguments)[1]
    status, printed = command(*arguments, "--model", llama)
    assert status == 1
    assert "reply 1: the bits match" in printed
    assert "reply 1: not checked: id, model, created" in printed
    assert "reply 2: the file's choices[1].message.content is not" in printed
    assert "reply 3: the bits differ" in printed


def test_parity_names_the_first_op_whose_bits_differ(bert, monkeypatch):
    recording = record(bert, {"input": "a cat"}, bit_exact=True, tuned=False)
    matmul = NativeExactKernels.matmul

    def off_by_one_bit(self, a, b):
        result = matmul(self, a, b)
        return result.nextafter(result + 1) if b.shape[1] == 128 else result

    with Target(str(bert), platform="cpu", bit_exact=True) as target:
        assert target.check(recording).verdict == "identical"
        monkeypatch.setattr(NativeExactKernels, "matmul", off_by_one_bit)
        report = target.check(recording)
    [cause] = report.causes
    assert (report.verdict, cause.op, cause.module) == ("differs", "linear", "model.encoder.layer.0.intermediate.dense")
