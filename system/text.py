"""Users' text on its way in and out."""

import webencodings


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or whatever a byte order mark says: Windows PowerShell and Excel write UTF-16."""
    return webencodings.decode(content, "utf-8", errors)[0]


def encodable(text: str) -> str:
    """With `?` for each lone surrogate, which UTF-8 cannot hold. File names and JSON escapes can have them."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """For a terminal or a log: a file's or a class's name can then neither steer it nor begin a line of its own."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
