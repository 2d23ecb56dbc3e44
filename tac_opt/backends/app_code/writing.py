"""What the languages share: string literals, and lines that only some apps need."""

from collections.abc import Callable


def quoted(text: str, escape: Callable[[str], str], special: str = "") -> str:
    """A literal. `escape` spells a character that cannot be printed."""

    def spelled(character: str) -> str:
        if character in f'"\\{special}':
            return f"\\{character}"
        return character if character.isprintable() else escape(character)

    return f'"{"".join(map(spelled, text))}"'


def code(*lines: str | bool) -> str:
    """`condition and line` leaves the line out unless the condition holds."""
    return "\n".join(line for line in lines if isinstance(line, str))
