"""Reads the messages of a conversation. A normalised one has a text as its content, or parts if it has pictures."""

from typing import Any

from omni_core import InvalidRequestError

Message = dict[str, Any]  # a role, a content, and whatever other keys a template reads
Part = dict[str, Any]  # {"type": "text", "text": ...}, or {"type": "image", "image": ...}
Content = str | list[Part]

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
SYSTEM_ROLES = ("system", "developer")


def normalize(message: Message, index: int, template_roles: set[str]) -> Message:
    """Copy a message, with a role that the template knows. `template_roles` are those that it names."""
    # Clients send back a reply with all its empty keys, and some templates look only at whether a key is there.
    copy = {key: value for key, value in message.items() if value is not None and value != []}
    if "reasoning" in copy:
        copy.setdefault("reasoning_content", copy["reasoning"])
    return {**copy, "role": _role_of(message, index, template_roles), "content": _content_of(message, index)}


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def pictures_of(message: Message) -> list[object]:
    """The message's pictures, as they were given."""
    return [part["image"] for part in parts_of(message) if part["type"] == "image"]


def joined(*contents: Content) -> Content:
    """Join the contents of messages. The result is a text, unless one of them has pictures."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "".join(texts)
    return [part for content in contents if content for part in parts_of({"content": content})]


def with_text_after(message: Message, text: str) -> Message:
    return {**message, "content": joined(message["content"], text)}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join all system and developer messages, in their order, into one system message at the start."""
    contents: list[Content] = []
    for message in messages:
        if message["role"] in SYSTEM_ROLES and message["content"]:
            contents += ["\n\n", message["content"]]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if not contents:
        return others
    return [{"role": "system", "content": joined(*contents[1:])}, *others]


def without_system_message(messages: list[Message], into: int = 0) -> list[Message]:
    """Put all system and developer messages before the text of a user's message: 0 is the first, and -1 the last."""
    if not any(message["role"] == "user" for message in messages):
        return messages
    system, *others = with_one_system_message(messages)
    if system["role"] != "system":
        return [system, *others]
    index = [index for index, message in enumerate(others) if message["role"] == "user"][into]
    others[index] = {**others[index], "content": joined(system["content"], "\n\n", others[index]["content"])}
    return others


def with_alternating_turns(messages: list[Message]) -> list[Message]:
    """Join each run of the user's messages into one, and move the system messages into the first."""
    turns: list[Message] = []
    for message in without_system_message(messages):
        if turns and message["role"] == turns[-1]["role"] == "user":
            turns[-1] = {**turns[-1], "content": joined(turns[-1]["content"], "\n\n", message["content"])}
        else:
            turns.append(message)
    return turns


def _role_of(message: Message, index: int, template_roles: set[str]) -> str:
    role = message.get("role")
    if not role or not isinstance(role, str):
        raise InvalidRequestError(f"messages.{index} needs a role")
    if role in template_roles:
        return role
    if role == "developer":  # OpenAI's newer name for the system role
        return "system"
    if role not in _COMMON_ROLES:
        raise InvalidRequestError(
            f"messages.{index} has the role {role[:40]!r}, which the model's chat template does not know; "
            f"use one of: {', '.join(_COMMON_ROLES)}"
        )
    return role


def _content_of(message: Message, index: int) -> Content:
    """A list that has only texts is joined with line breaks."""
    content = message.get("content")
    if content is None and any(message.get(key) for key in ("tool_calls", "reasoning", "reasoning_content")):
        return ""
    if not isinstance(content, list):
        return _checked_text(content, index)
    parts = [_as_part(part, index) for part in content]
    if any(part["type"] == "image" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _as_part(part: object, index: int) -> Part:
    if isinstance(part, dict):
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": _checked_text(part["text"], index)}
        if part.get("type") in ("image", "image_url"):
            picture = part.get("image_url", part.get("image", part.get("url")))
            return {"type": "image", "image": picture.get("url") if isinstance(picture, dict) else picture}
    raise InvalidRequestError(f"messages.{index} has a part that is not text, and not a picture")


def _checked_text(text: object, index: int) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"messages.{index} needs text as its content")
    try:
        text.encode()
    except UnicodeError:
        raise InvalidRequestError(f"messages.{index} is not valid Unicode") from None
    return text
