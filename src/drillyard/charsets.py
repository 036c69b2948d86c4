"""Turning the bytes of a user's file into text."""

from bs4 import UnicodeDammit

from drillyard.progress import say


def decode(data: bytes, source: str) -> str:
    """Text from UTF-8, UTF-16 or UTF-32, or else from Windows-1252, as Excel and Notepad save western text."""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        say(f"  {source} is not UTF-8, and was read as {encoding}. If its letters look wrong, save it as UTF-8.")
    return decoded.unicode_markup or ""
