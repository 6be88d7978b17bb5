"""A message reaches the model under a role that its template knows, or is refused."""

import shutil
from pathlib import Path

import pytest
import transformers

from omni_core import ChatRequest, InvalidRequestError, Omni
from omni_transformers.prompt.template import ChatTemplate, Conversation
from support.texts import Stock, user

PUBLISHED_TEMPLATES = Path(__file__).parents[2] / ".venv/trl/trl/chat_templates"
TEMPLATES = {
    "writes any role": "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}",
    "drops other roles": (
        "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
        "{{ m.role }}:{{ m['content'].split('</think>')[-1] | trim | upper }};{% endfor %}"
    ),
    "has its own roles": (
        "{% for m in messages %}{% if m.role == \"developer\" %}D{% elif m.role == 'ipython' %}P{% else %}U{% endif %}"
        "{{ m.content }}{% endfor %}"
    ),
    "reads only a first system message": (
        "{% if messages[0].role == 'system' %}[{{ messages[0].content }}]{% endif %}"
        "{% for m in messages if m.role != 'system' and not m.tool_calls %}{{ m.content }};{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    """For each template, the engine and the stock model."""
    loaded = {}
    for name, template in TEMPLATES.items():
        folder = shutil.copytree(llama, tmp_path_factory.mktemp("roles") / "model")
        (folder / "chat_template.jinja").write_text(template)
        loaded[name] = (Omni(folder, platform="cpu"), Stock(folder))
    yield loaded
    for omni, _ in loaded.values():
        omni.close()


def conversation(roles):
    return [{"role": role, "content": f"<think>hm</think> text {index} "} for index, role in enumerate(roles.split())]


@pytest.mark.parametrize(
    ("template", "given", "rendered"),
    [
        ("writes any role", "developer user tool", "system user tool"),
        ("drops other roles", "developer user assistant user", "system user assistant user"),
        ("has its own roles", "developer user ipython", "developer user ipython"),
        ("reads only a first system message", "developer user", "system user"),
    ],
)
def test_a_role_is_rendered_as_the_template_knows_it(template, given, rendered, models):
    omni, stock = models[template]
    ids = stock.tokenizer.apply_chat_template(conversation(rendered), add_generation_prompt=True)["input_ids"]
    ours, theirs = omni.chat([conversation(given), {"prompt": ids}], temperature=0, max_tokens=6)
    assert ours.outputs[0].prompt_tokens == len(ids)
    assert ours.token_ids == theirs.token_ids


@pytest.mark.parametrize(
    ("template", "roles", "cause"),
    [
        ("writes any role", "system usr", "messages.1 has the role 'usr', which the model's chat template does not"),
        ("writes any role", "User", "messages.0 has the role 'User'"),
        ("drops other roles", "content", "messages.0 has the role 'content'"),
        ("drops other roles", "user assistant tool", "messages.2 would be ignored.*'tool'"),
        ("drops other roles", "system user developer tool", "messages.3 would be ignored.*'tool'"),
    ],
)
def test_a_role_that_would_be_lost_is_refused(template, roles, cause, models):
    with pytest.raises(InvalidRequestError, match=cause):
        models[template][0].chat(conversation(roles))


def test_a_template_may_leave_out_empty_texts_and_those_of_tool_calls(models):
    omni, _ = models["reads only a first system message"]
    call = {"role": "assistant", "content": "Let me look.", "tool_calls": [{"function": {"name": "look"}}]}
    messages = [*conversation("user"), call, {"role": "system", "content": ""}]
    assert omni.chat(messages, max_tokens=1, ignore_eos=True)[0].finish_reason == "length"


def published(name, llama):
    if not PUBLISHED_TEMPLATES.exists():
        pytest.skip("`make test` installs the templates")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = (PUBLISHED_TEMPLATES / f"{name}.jinja").read_text()
    return ChatTemplate(tokenizer)


def test_system_messages_are_joined_only_where_the_template_would_lose_one(models):
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "developer", "user")]
    for name, expected in [
        ("reads only a first system message", "[s\n\nd]u;u;"),
        ("writes any role", "<s>system:s</s><s>user:u</s><s>system:d</s><s>user:u</s>"),
    ]:
        omni, stock = models[name]
        ours, theirs = omni.chat([messages, {"prompt": stock.tokenizer.encode(expected)}], temperature=0, max_tokens=6)
        assert (ours.outputs[0].prompt_tokens, ours.token_ids) == (theirs.outputs[0].prompt_tokens, theirs.token_ids)


@pytest.mark.parametrize("name", ["qwen3_6", "qwen3_vl", "gemma", "gemma3", "smollm3", "gptoss", "mistral_nemo"])
def test_published_templates_take_system_messages_anywhere(name, llama):
    template = published(name, llama)
    for roles in ("system developer user", "developer developer user", "user assistant developer user system"):
        messages = [{"role": role, "content": f"text {index}"} for index, role in enumerate(roles.split())]
        text, _ = template.render(Conversation(template.normalize(messages), {"add_generation_prompt": True}))
        assert [text.count(message["content"]) for message in messages] == [1] * len(messages)


def test_a_template_that_needs_turns_to_alternate_takes_two_messages_of_the_user(llama):
    template = published("gemma3", llama)
    messages = template.normalize([*user("one"), *user("two")])
    assert template.render(Conversation(messages, {}))[0] == template.render(Conversation(user("one\n\ntwo"), {}))[0]


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({"reasoning_effort": "max"}, "<think>"),
        ({"reasoning_effort": "none"}, "</think>"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
        ({"chat_template_kwargs": {"thinking": True}}, "<think>"),
    ],
)
def test_a_switch_for_reasoning_that_is_named_thinking(fields, end, llama):
    template = published("deepseekv3_v5", llama)
    text, _ = template.render(Conversation(user("Hi"), template.options_for(ChatRequest(**fields))))
    assert text.endswith(end)


def test_half_an_emoji_in_a_calls_arguments_is_refused_in_plain_words(models):
    call = {"id": "a", "type": "function", "function": {"name": "say", "arguments": '{"text": "\\ud83d"}'}}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    with pytest.raises(InvalidRequestError, match="not valid Unicode"):
        models["writes any role"][0].chat([messages], max_tokens=1)
