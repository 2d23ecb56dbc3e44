"""Undoes what a spreadsheet does to a table that it saves again."""

import csv
from collections.abc import Iterator

import re2

_HEADER = re2.compile(r'(?i)node type\]?"? *([,;\t])')
_FIGURE = re2.compile(r"^-?[\d.,]+(?:[eE][-+]?\d+)?[ \x{a0}\x{202f}]?%?$")
# A banner starts with "=", so it is read as a formula, and saved as that formula's error.
_FAILED_FORMULA = re2.compile(r"(?i)^(?:#[a-zà-ÿ¿¡]+[?!]|(?:err|fehler) ?:\d+)$")
LOST_BANNER = "="


def plain_lines(text: str) -> Iterator[str]:
    """Each line without quotes and padding, with commas between cells and with decimal points."""
    header = _HEADER.search(text)
    delimiter = header[1] if header else ","
    for line in text.split("\n"):
        if '"' in line or (delimiter != "," and "," in line) or delimiter == ";":
            line = ", ".join(map(_plain_cell, _cells(line, delimiter)))
        line = line.strip().strip(",; \t").removeprefix("'")
        yield LOST_BANNER if len(line) < 16 and _FAILED_FORMULA.match(line) else line


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def _plain_cell(cell: str) -> str:
    cell = cell.strip()
    if cell[-1:] in "0123456789%" and _FIGURE.match(cell):
        return "".join(cell.replace(",", ".").split())
    return cell
