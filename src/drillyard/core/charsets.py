"""Turning the bytes of a user's file into text."""

import re

from drillyard.core.errors import InputError
from drillyard.core.progress import say

_WESTERN = "windows-1252"


def decode(data: bytes, source: str) -> str:
    """Text from UTF-8, UTF-16 or UTF-32, or else from Windows-1252, which Excel and Notepad write.

    A file that came out garbled is refused, since one stray byte would otherwise spoil every accent
    in it.
    """
    if data.isascii() and b"\0" not in data:  # Wide encodings have zeros.
        return data.decode()
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(data, user_encodings=["utf-8", _WESTERN])
    text = decoded.unicode_markup or ""
    encoding = decoded.original_encoding
    marked = decoded.detector.sniffed_encoding
    is_unicode = encoding == (marked or "utf-8") and not decoded.contains_replacement_characters
    if not text or is_unicode:
        return text
    from ftfy.badness import is_bad  # Its import takes a tenth of a second, and few files need it.

    if marked or encoding != _WESTERN or is_bad(text):
        raise _stray_byte(data, source)
    say(
        f"  {source} is not UTF-8, and was read as {encoding}. "
        "If its letters look wrong, save it as UTF-8."
    )
    return text


def _stray_byte(data: bytes, source: str) -> InputError:
    before = re.split("[\udc80-\udcff]", data.decode(errors="surrogateescape"), maxsplit=1)[0]
    lines = re.split("\r\n?|\n", before)
    return InputError(
        f"{source}, line {len(lines)}: the byte after {lines[-1][-20:]!r} is not UTF-8, "
        "and the file is not Windows-1252 either. Type that character again, "
        'or save the file as UTF-8 ("CSV UTF-8" in Excel).'
    )
