"""Gets the bytes of a picture that a body holds, as an upload or as a data URL."""

import base64

from omni_server.errors import field_error
from omni_server.protocol.parsing.json_text import parse_object

_WHITESPACE = b" \t\n\r\v\f"


def picture_bytes(name: str, value: object) -> bytes:
    """Return the file in an upload or a data URL. A path or an address is refused: the server would have to open it.

    The URL may be wrapped as OpenAI's clients wrap it, as in `{"image_url": {"url": ...}}`.
    """
    if isinstance(value, str) and value.startswith("{"):
        value = parse_object(name, value)
    for key in ("image_url", "url"):
        if isinstance(value, dict):
            value = value.get(key, value)
    if isinstance(value, bytes):
        return value

    if isinstance(value, str) and value.startswith("data:"):
        comma = value.find(",")
        if comma > 0 and value.endswith(";base64", 0, comma):
            return _decode_base64(name, value[comma + 1 :])
    raise field_error(name, "give an upload or a base64 data URL; this server opens no file or address")


def _decode_base64(name: str, text: str) -> bytes:
    try:
        return base64.b64decode(text.encode("ascii").translate(None, _WHITESPACE), validate=True)
    except ValueError:
        raise field_error(name, "its data URL is not base64") from None
