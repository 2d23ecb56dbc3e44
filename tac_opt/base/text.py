"""Wording shared by messages and reports."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(name: object) -> str:
    """A file's name may hold bytes that are no text, which JSON refuses. They become `?`."""
    return str(name).encode(errors="replace").decode()


def shorten(text: str, width: int = 60) -> str:
    """Drops the start of a long name: converters put the distinctive part last."""
    return text if len(text) <= width else "…" + text[1 - width :]


def plural(count: int, noun: str) -> str:
    """Writes `1 op` and `2,000 ops`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int], limit: int = 6) -> str:
    """Writes 1, 2, 3, 7 as `1-3, 7`."""
    return describe_places([(0, number) for number in numbers], limit)


def describe_places(places: Iterable[tuple[int, int]], limit: int = 6) -> str:
    """Ops by (subgraph, index), as pins write them: `3-5, 2:7`."""
    spans = []
    for _, run in groupby(enumerate(sorted(places)), lambda n: (n[1][0], n[1][1] - n[0])):
        (subgraph, first), *rest = (place for _, place in run)
        span = f"{first}-{rest[-1][1]}" if rest else str(first)
        spans.append(f"{subgraph}:{span}" if subgraph else span)
    return ", ".join(spans[:limit]) + (", …" if len(spans) > limit else "")


def amount(value: float) -> str:
    """A cost, with decimals only where they matter."""
    if value == 0 or abs(value) >= 1e15:
        return f"{value:.4g}"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def rate(period: float, unit: str, form: str = "{}") -> str:
    """Inputs a second, in that form; nothing if the period is no time."""
    return form.format(f"{amount(1e6 / period)} inputs a second") if unit == "us" and period else ""


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "under 0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def size(nbytes: int) -> str:
    """Bytes, in the largest decimal unit that fits."""
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:,.1f} {name}"
    return plural(nbytes, "byte")


def first_few(items: Sequence[str], limit: int = 5) -> str:
    """The start of a list that may be long."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest
