"""Files of inputs, and the commands that run them."""

import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from omni_core import GenerationError, InvalidRequestError, Omni
from omni_core.cli import main
from omni_io import input_file
from support.helpers import omni as omni_process
from support.texts import user
from support.toy import ToyPlugin

TEXT = "café\n\n  \n漢字\u2028 one\nlast"


@pytest.fixture
def omni(monkeypatch, capsys, tmp_path):
    """Runs the `omni` command in this process, which saves importing torch again."""

    def run(*arguments, input=""):
        path = tmp_path / "stdin"
        path.write_text(input)
        monkeypatch.setattr(sys, "argv", ["omni", *map(str, arguments)])
        capsys.readouterr()
        with path.open() as stdin, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            with pytest.raises(SystemExit) as stopped:
                main()
        return subprocess.CompletedProcess(arguments, stopped.value.code or 0, *capsys.readouterr())

    # The command changes these for its whole process.
    monkeypatch.setattr(gc, "set_threshold", lambda *thresholds: None)
    with mock.patch.dict(os.environ):
        yield run


def read(path, data):
    path.write_bytes(data)
    with input_file(path, "input") as inputs:
        return [(line.number, line.item) for line in inputs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline, tmp_path):
    expected = [(1, "café"), (4, "漢字\u2028 one"), (5, "last")]
    assert read(tmp_path / "in.txt", TEXT.replace("\n", newline).encode(encoding)) == expected
    lines = f'{{"input": "é"}}{newline}{newline}"b"{newline}[1]{newline}'.encode(encoding)
    assert read(tmp_path / "in", lines) == [(1, {"input": "é"}), (3, "b"), (4, {"input": [1]})]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.txt", "a\n\ncafé".encode("cp1252"), "line 3: it is not UTF-8"),
        ("in.txt", "a\nb".encode("utf-16")[:-1], "line 2"),
        ("in.jsonl", b'"a"\n{"input": ', "line 2: it is not one JSON value"),
        ("in.txt", b"\xef\xbb\xbf\r\n", "has no inputs"),
    ],
)
def test_a_bad_line_is_named(name, data, cause, tmp_path):
    with pytest.raises(InvalidRequestError, match=cause):
        read(tmp_path / name, data)


@pytest.mark.parametrize("queue_limit", [None, 1])
def test_results_come_in_order_from_a_bounded_window(queue_limit, tmp_path):
    items = [{"steps": 50}, {"fail_at": 0}, *[{"steps": 1}] * 200]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, items)))
    seen = []

    def run(inputs, engine):
        for line, result in inputs.run(engine, {}):
            assert len(engine.scheduler.waiting) <= 32
            seen.append((line.number, result.finish_reason))

    with input_file(path, "") as inputs, ToyPlugin().open(max_waiting_queue_length=queue_limit) as engine:  # noqa: SIM117
        with pytest.raises(GenerationError, match="1 of 202 inputs failed; the first is line 2"):
            run(inputs, engine)
    assert seen == [(number, "error" if number == 2 else "stop") for number in range(1, 203)]


def test_a_whole_number_whose_point_may_mark_thousands_is_refused(omni, llama, tmp_path):
    (tmp_path / "in.csv").write_text("text,seed,temperature\na,2.0,1.000\nb,2.000,1\n")
    assert "line 3: seed: 2.000 could be" in omni("chat", llama, "--file", tmp_path / "in.csv").stderr


def test_every_line_is_validated_before_any_runs(omni, bert, tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("fine\n\n" + "a" * 300)
    kept = tmp_path / "out.jsonl"
    kept.write_text("kept")
    done = omni("embed", bert, path, "-o", kept)
    assert done.returncode == 2
    assert kept.read_text() == "kept"
    assert "line 3: the input has 300 tokens" in done.stderr


def test_embed_from_a_pipe(bert):
    done = omni_process("embed", bert, "-", input='{"input": "a", "request_id": 7}\n\n"b"\n')
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["request_id"] == 7
    assert second["line"] == 3
    with Omni(bert) as engine:
        np.testing.assert_allclose(second["embedding"], engine.embed("b")[0].embedding, atol=1e-5)


def test_chat_from_a_file_and_in_conversation(omni, llama, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(f'"Hi"\n{json.dumps(user("Hi"))}\n{{"prompt": "a", "n": 2}}')
    flags = ["--temperature", 0, "--max-tokens", 9, "--stop", "zz", "--stop", "yy"]
    assert omni("chat", llama, "--file", path, "-o", tmp_path / "out", *flags).returncode == 0
    records = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    with Omni(llama) as model:
        first = model.chat("Hi", temperature=0, max_tokens=9)[0].text
        history = [*user("Hi"), {"role": "assistant", "content": first}, *user("More")]
        second = model.chat(history, temperature=0, max_tokens=9)[0].text
    assert records[0]["text"] == first
    assert records[1]["text"] == first
    assert len(records[2]["outputs"]) == 2
    assert omni("chat", llama, *flags, input="Hi\nMore\n").stdout == f"{first}\n{second}\n"


def test_generate_from_a_file(omni, tiny, tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("a cat\n\na dog\n")
    assert omni("generate", tiny["sd"], "--file", path, "--steps", 2, "-o", tmp_path / "p.png").returncode == 0
    prompts = [json.loads(Image.open(tmp_path / f"p-{n}.png").info["omni"])["request"]["prompt"] for n in (1, 3)]
    assert prompts == ["a cat", "a dog"]


def test_chat_from_a_table_and_with_piped_text(omni, llama, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text('id,prompt,max_tokens,topic\n7,Hi,3,a\n8,"Summarise\n\nnotes\nmore",,b\n')
    flags = ["--temperature", 0, "--max-tokens", 9]
    done = omni("chat", llama, "--file", path, *flags)
    first, second = map(json.loads, done.stdout.splitlines())
    assert "'topic'" in done.stderr
    assert [first["id"], second["id"]] == ["7", "8"]
    with Omni(llama) as model:
        short, long = model.chat(["Hi", "Summarise\n\nnotes\nmore"], temperature=0, max_tokens=9)
    assert first["token_ids"] == short.token_ids[:3]
    assert second["token_ids"] == long.token_ids
    piped = omni("chat", llama, "--prompt", "Summarise", *flags, input="notes\nmore\n")
    assert piped.stdout == f"{long.text}\n"


def test_chat_with_an_embedding_model_says_what_to_use(omni, bert):
    done = omni("chat", bert, input="")
    assert done.returncode == 2
    assert "it is an embedding model, so use `omni embed`" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "embed {bert} - -o stdin",
        "embed {bert} in.txt -o {bert}/model.safetensors",
        "chat {llama} --file in.jsonl -o p-2.png",
        "transcribe {llama} - -o stdin",
        "generate {sd} --image p-2.png -o p-2.png",
        "generate {sd} --mask p-2.png --image stdin -n 3 -o p.png",
        "generate {sd} --file edits.jsonl --steps 2 -o p.png",
        "parity record {sd} --on cpu --file in.txt -o in.txt",
        "parity run {sd} --reference cpu --candidate cpu --image p-2.png -o p-2.png",
        "parity sweep {bert} --file in.txt --json {bert}/config.json",
        "conformance --platform cpu --expected-failures in.txt --json in.txt",
    ],
)
def test_no_command_writes_over_a_file_that_it_reads(command, omni, bert, llama, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bert = shutil.copytree(bert, "bert")
    Image.new("RGB", (16, 16)).save("p-2.png")
    Path("in.txt").write_text("a cat\n")
    Path("in.jsonl").write_text(json.dumps(user([{"type": "image", "image": "p-2.png"}])))
    Path("edits.jsonl").write_text('{"prompt": "a", "image": "p-2.png"}\n"a dog"\n')
    Path("stdin").write_text("a cat\n")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    done = omni(*command.format(bert=bert, llama=llama, sd=tiny["sd"]).split(), input="a cat\n")
    assert (done.returncode, "it is an input" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in files} == files


def test_a_file_that_loses_lines_while_it_runs_is_an_error(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"steps": 1}\n' * 3)
    with input_file(path, "") as inputs, ToyPlugin().open() as engine:
        path.write_text('{"steps": 1}\n')
        with pytest.raises(GenerationError, match="it had 3 inputs, and 1 were read"):
            list(inputs.run(engine, {}))


def test_a_picture_names_no_local_path(omni, tiny, tmp_path):
    assert omni("generate", f"{tiny['sd']}/", "--prompt", "a", "--steps", 1, "-o", tmp_path / "a.png").returncode == 0
    metadata = Image.open(tmp_path / "a.png").info["omni"]
    assert (json.loads(metadata)["model"], "/" in metadata) == (Path(tiny["sd"]).name, False)


@pytest.mark.parametrize(("variable", "flags"), [("", []), (" ", []), ("secret", ["--api-key", ""])])
def test_an_empty_api_key_starts_no_server(variable, flags, omni):
    os.environ["OMNI_API_KEY"] = variable
    done = omni("serve", "./no-model", *flags)
    assert (done.returncode, "the key is empty" in done.stderr) == (2, True)
