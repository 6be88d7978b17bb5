"""The headers that carry a reply's warnings and digests, for which a file or a plain text has no place."""

from collections.abc import Iterable
from urllib.parse import quote

_MAX_WARNINGS_LENGTH = 2000  # characters; by default, nginx takes 4 KiB for all the headers of a response
_MORE = "..."


def warnings_header(warnings: Iterable[str]) -> dict[str, str]:
    """`X-Warnings`, if there are any: the texts, with `; ` between them, percent-encoded. A long one ends in `...`."""
    text = "; ".join(warnings).strip()
    if not text:
        return {}
    value = ""
    for character in text:
        encoded = quote(character, safe=" ,;", errors="replace")
        if len(value) + len(encoded) > _MAX_WARNINGS_LENGTH - len(_MORE):
            value += _MORE
            break
        value += encoded
    return {"X-Warnings": value}


def digest_header(digests: Iterable[str | None]) -> dict[str, str]:
    """`X-Digest`, for a bit-exact reply that is a file: the digest of each output, with commas between them."""
    value = ",".join(filter(None, digests))
    return {"X-Digest": value} if value else {}
