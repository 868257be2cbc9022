"""Notices and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("steerlet")

_SECONDS_BETWEEN_LINES = 15
_PLURAL = re.compile(r"(?<=x)es\b|s\b")
# With those that turn text around, and the surrogates that stand for a file name's undecodable bytes.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def notice(message: str) -> None:
    """Tell the user something that is no error. Programs can silence the `steerlet` logger."""
    log.warning(printable(message))


@contextmanager
def quiet_repeats() -> Iterator[None]:
    """Give each notice once, in work that makes the same call many times."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.msg in seen
        seen.add(record.msg)
        return not was_seen

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot drive a terminal or reorder a page."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def counted(count: int, things: str) -> str:
    """A count with its noun, as in "3 blank rows skipped". For one thing, the first word that ends in s loses it."""
    if count == 1:
        things = _PLURAL.sub("", things, count=1)
    return f"{count:,} {things}"


def _time_left(seconds: float) -> str:
    if seconds < 100:
        return f"about {seconds:.0f} s left"
    return f"about {seconds / 60:,.0f} min left"


@contextmanager
def progress(title: str, total: int | None = None, done: int = 0, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note="")`. A terminal gets a bar; a log file gets a line now and then."""
    show = show and log.isEnabledFor(logging.WARNING)
    live = show and sys.stderr.isatty()
    bar = Progress(
        TextColumn(printable(title), markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        speed_estimate_period=600,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    started = last_line = time.monotonic()
    first_done = done

    def advance(count: int, note: str = "") -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, completed=done, note=note)
        if show and not live and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            parts = [f"{done:,} of {total:,}" if total else f"{done:,}", note]
            if total and first_done < done < total:
                parts.append(_time_left((last_line - started) * (total - done) / (done - first_done)))
            notice(f"{title}: {', '.join(filter(None, parts))}")

    if live:
        with bar:
            yield advance
    else:
        yield advance


class Once(set[str]):
    """Call it in place of `notice`, to give each message once."""

    def __call__(self, message: str) -> None:
        if message not in self:
            self.add(message)
            notice(message)
