"""Lines of text for a console.

A terminal gets them wrapped to its width. A pipe or a log gets each sentence whole, so that grep finds it,
and only lists are wrapped there.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style

from train.config.secrets import without_passwords

_LONGEST_INDENT = 16
_INDENT = 4
_LOG_WIDTH = 100
_GLUE = "\0"  # Stands for the spaces inside an item of a list while it is wrapped.


class Line(NamedTuple):
    """A styled label, followed by text."""

    label: str = ""
    text: str = ""
    style: str = "bold"  # Of the label.
    wraps: bool = True  # A table's rows, and what is to be pasted, do not.
    is_list: bool = False


@dataclass(frozen=True)
class Page:
    """Lines that can be shown on a console, or turned into a string."""

    lines: Sequence[Line]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            text = _text(line, options.max_width if console.is_terminal else None)
            label = line.label if text.partition("\n")[0] else line.label.rstrip()
            yield Segment(label, Style.parse(line.style))
            yield Segment(text + "\n")

    def __str__(self) -> str:
        return "\n".join(_trimmed(line.label + _text(line, None)) for line in self.lines)

    def show(self, console: Console | None = None) -> None:
        (console or Console()).print(self, crop=False)


def _trimmed(text: str) -> str:
    return "\n".join(part.rstrip() for part in text.split("\n"))


def _text(line: Line, terminal_width: int | None) -> str:
    width = terminal_width or (_LOG_WIDTH if line.is_list else None)
    text = _wrapped(line, width) if width and line.wraps else line.text
    return text.replace(_GLUE, " ")


def _wrapped(line: Line, width: int) -> str:
    """Later lines start under the text, unless the label is long."""
    start = len(line.label)
    indent = " " * (start if start <= _LONGEST_INDENT else _INDENT)
    if start > _LONGEST_INDENT and start + len(line.text.partition(" ")[0]) > width:
        return f"\n{indent}{_wrapped(Line(indent, line.text), width)}"
    filled = textwrap.fill(
        line.text,
        width,
        initial_indent=" " * start,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return filled[start:]


def heading(title: str, remark: str = "") -> list[Line]:
    return [Line(), Line(f"{title} " if remark else title, remark)]


def labelled(rows: Iterable[tuple[str, str]]) -> list[Line]:
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    return [Line(label.ljust(width), without_passwords(text)) for label, text in rows]


def listing(label: str, items: Iterable[str], separator: str = " ", style: str = "cyan") -> Line:
    """A list that is wrapped between its items, and never inside one."""
    return Line(label, separator.join(item.replace(" ", _GLUE) for item in items), style, is_list=True)


def table(rows: Sequence[Sequence[str]], gap: int = 2) -> Iterator[Line]:
    """Right-aligned columns, under a first row of headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        text = (" " * gap).join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        yield Line(text=text, wraps=False) if index else Line(text, style="dim")
