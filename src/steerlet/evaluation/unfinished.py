"""An evaluation may take hours. When a late part of it fails or is stopped, the parts that were finished are kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from steerlet.evaluation.report import Report


class Unfinished(BaseException):
    """An exception that carries a report's finished parts, and the error, to the caller that writes reports."""

    def __init__(self, report: Report, error: BaseException) -> None:
        self.report = report
        self.error = error


@contextmanager
def keeping_finished(finished: Callable[[], Report | None], part: str) -> Iterator[None]:
    """A context for the work on one `part`, which turns any error into `Unfinished`.

    `finished` gives the report of the earlier parts. If there is none, the error is left as it is.
    """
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
    """A context that delivers what failed work has finished, and raises its error with those `rows` attached."""
    try:
        yield
    except Unfinished as unfinished:
        deliver(unfinished.report)
        error = unfinished.error
        vars(error)["rows"] = unfinished.report.rows
        raise error from error.__cause__
