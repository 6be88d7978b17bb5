"""Tables, JSON arrays and batch files give the inputs that a clean file of lines would."""

import json

import pytest

from omni_core import ChatRequest, EmbedRequest, InvalidRequestError
from omni_io import input_file

TEXTS = ["Say hi", 'Two\nlines, "quoted"']
QUOTED = '"Two\nlines, ""quoted"""'
MESSAGES = [{"role": "user", "content": "Hi"}]


def read(path, text, kind=ChatRequest):
    path.write_bytes(text.encode())
    with input_file(path, "messages") as inputs:
        return [(*line.as_input(kind.model_fields), line.labels) for line in inputs]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", f"prompt\nSay hi\n{QUOTED}\n"),
        ("in.csv", f"\ufeffText ,topic\nSay hi,a\n,\n\n{QUOTED},b"),
        ("in.CSV", f"sep=;\ntopic;Input\na;Say hi\nb;{QUOTED};\n"),
        ("in.tsv", f"topic\tprompt\na\tSay hi\nb\t{QUOTED}\n"),
        ("in.csv", f"topic,prompt\na, Say hi\nb, {QUOTED}\n"),
        ("in.json", json.dumps(TEXTS)),
        ("piped", json.dumps(TEXTS, indent=2)),
        ("in.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("in.json", "\n".join(json.dumps({"input": text}, indent=2) for text in TEXTS)),
    ],
)
def test_forms_of_the_same_two_prompts(name, text, newline, tmp_path):
    assert read(tmp_path / name, text.replace("\n", newline)) == [(text, {}, {}) for text in TEXTS]


def test_a_table_of_one_column_needs_no_quotes_for_a_comma(tmp_path):
    assert read(tmp_path / "in.csv", "prompt\nHello, world; bye\n") == [("Hello, world; bye", {}, {})]


@pytest.mark.parametrize("first", ["input,output", "id\ttext", '{"text": "a"}'])
def test_a_text_file_is_text_whatever_its_first_line(first, tmp_path):
    assert read(tmp_path / "in.txt", f"{first}\nhello, world\n") == [(first, {}, {}), ("hello, world", {}, {})]


def test_ids_come_back_and_other_fields_are_passed_on(tmp_path):
    assert read(tmp_path / "in.csv", "id,prompt,Max Tokens\n007,a,5\n") == [("a", {"max_tokens": "5"}, {"id": "007"})]
    assert read(tmp_path / "in.jsonl", '{"id": 7, "text": "a", "seed": 1}') == [("a", {"seed": 1}, {"id": 7})]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_list_of_messages_is_one_input_and_a_list_of_those_is_several(indent, tmp_path):
    expected = ({"messages": MESSAGES}, {}, {})
    assert read(tmp_path / "in.json", json.dumps(MESSAGES, indent=indent)) == [expected]
    assert read(tmp_path / "in.json", json.dumps([MESSAGES] * 2, indent=indent)) == [expected] * 2


def test_an_openai_batch_file(tmp_path):
    def line(url, **body):
        return json.dumps({"custom_id": "a", "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}})

    chat = line("/v1/chat/completions", messages=MESSAGES, max_completion_tokens=5, stream=False, stop=None)
    assert read(tmp_path / "in.jsonl", chat) == [({"messages": MESSAGES, "max_tokens": 5}, {}, {"custom_id": "a"})]
    assert read(tmp_path / "in.jsonl", line("/v1/embeddings", input=["x", "y"]), EmbedRequest) == [
        ({"input": "x"}, {}, {"custom_id": "a", "index": 0}),
        ({"input": "y"}, {}, {"custom_id": "a", "index": 1}),
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", "question;answer\na;b\n", "line 1: .* it is 'question;answer'"),
        ("in.csv", "id,type,content\n1,text,What is rain?\n2,code,a\n", "line 1: .* it is 'id,type,content'"),
        ("in.csv", "a cat\na dog\ntext\na bird\n", "line 1: .* delete any title"),
        ("in.csv", "input,output\na,b\ninput,output\nc,d\n", "line 3: it repeats the header"),
        ("in.md", "input,output\nhello, world\n", "line 1: it could be a text or a table's header"),
        ("piped", "input,output\nhello, world\n", "line 1: it could be a text or a table's header"),
        ("piped", "Max Tokens; Prompt\n5; a\n", "line 1: it could be a text or a table's header"),
        ("in.json", '["a", {"custom_id": "a", "body": 5}]', "item 2: its body"),
        ("in.csv", "prompt,input\na,b\n", "line 1: .* must name one column"),
        ("in.csv", 'id,prompt\n1,"a\nb"\n2,Hello, world\n', "line 4: it has 3 cells"),
        ("in.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
        ("in.csv", "id,prompt\n1,\n", "line 2: its prompt is empty"),
        ("in.json", '[\n  "a",\n  "b"\n  "c"\n]', "line 4: it is not one JSON value"),
        ("in.jsonl", '{"custom_id": "a", "url": "/v1/moderations", "body": {}}', "line 1: its url"),
    ],
)
def test_a_file_that_is_ambiguous_or_broken_is_named(name, text, cause, tmp_path):
    with pytest.raises(InvalidRequestError, match=cause):
        read(tmp_path / name, text)
