"""An evaluation may take hours. When a late part of it fails or is stopped, the parts that were finished are kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from steerlet.evaluation.report import Report


class Unfinished(BaseException):
    """It carries the finished parts of a report, and the error, to the caller that writes reports."""

    def __init__(self, report: Report, error: BaseException) -> None:
        self.report = report
        self.error = error


@contextmanager
def keeping(finished: Callable[[], Report | None], part: str) -> Iterator[None]:
    """Around the work on one `part`. `finished` gives the report of the earlier ones, if there are any."""
    try:
        yield
    except BaseException as error:
        report = finished()
        if report is None:
            raise
        parts = report.parts
        cause = error
        if isinstance(error, Unfinished):  # Some of this part was finished too.
            parts = [*parts, *error.report.parts]
            cause = error.error
        # The error's own words may name local paths, so they stay out of the report.
        warning = f"This report is not whole: the run ended during {part}."
        raise Unfinished(replace(report, parts=parts, warnings=[*report.warnings, warning]), cause) from None


@contextmanager
def delivering_unfinished(deliver: Callable[[Report], object]) -> Iterator[None]:
    """If the work fails, deliver what it finished, and raise its error. That then has the finished `rows`."""
    try:
        yield
    except Unfinished as unfinished:
        deliver(unfinished.report)
        error = unfinished.error
        vars(error)["rows"] = unfinished.report.rows
        raise error from error.__cause__
