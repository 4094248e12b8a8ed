"""Decodes users' text, and makes it safe to encode or print."""

import webencodings


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or whatever a byte order mark says: Windows PowerShell and Excel write UTF-16."""
    return webencodings.decode(content, "utf-8", errors)[0]


def encodable(text: str) -> str:
    """Replaces each lone surrogate, which UTF-8 cannot hold, with `?`. File names and JSON escapes can have them."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Escapes unprintable characters, so that a file's or a class's name cannot steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
