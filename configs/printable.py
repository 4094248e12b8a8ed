"""Users' text in a terminal or a log."""


def printable(text: str) -> str:
    """A file's or a class's name can then neither steer the terminal nor begin a line of its own."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
