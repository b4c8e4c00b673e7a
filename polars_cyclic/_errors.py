"""The errors that users see: a code, a cause, the offending rows and a hint."""

from collections.abc import Collection
from typing import Literal

import polars as pl

MAX_EXAMPLE_ROWS = 5

type ErrorCode = Literal[
    "error",
    "invalid_argument",
    "limit_exceeded",
    "invalid_data",
    "invalid_rows",
    "no_events",
    "source_changed",
    "data_required",
    "not_estimable",
    "collinear",
    "infinite_coefficient",
    "no_convergence",
    "io_error",
    "invalid_file",
    "newer_format",
    "cluster_error",
]

_SUMMARIES: dict[ErrorCode, str] = {
    "invalid_data": "the data are invalid",
    "no_events": "the history has no events",
    "not_estimable": "the data do not determine the model",
    "collinear": "the terms are collinear",
    "infinite_coefficient": "a coefficient is infinite",
    "no_convergence": "the solver did not converge",
}


class CyclicError(Exception):
    """The base of every error that this package raises.

    Attributes
    ----------
    code : str
        Identifies the cause, such as `"invalid_rows"` or `"collinear"`. Unlike the message, it
        is stable between releases and quotes no data.
    summary : str
        The cause in words, without the values and rows that the message may quote.
    """

    code: ErrorCode = "error"

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        code: ErrorCode | None = None,
        summary: str | None = None,
    ) -> None:
        super().__init__(message if hint is None else f"{message}\n\nHint: {hint}")
        if code is not None:
            self.code = code
        self.summary = summary or _SUMMARIES.get(self.code, self.code.replace("_", " "))


class DataError(CyclicError):
    """The data or the file are invalid."""

    code: ErrorCode = "invalid_data"


class ArgumentError(CyclicError, ValueError):
    """An argument is not one that the call accepts."""

    code: ErrorCode = "invalid_argument"


class FitError(CyclicError):
    """The data do not determine the model."""

    code: ErrorCode = "not_estimable"


class LimitError(CyclicError):
    """A stated limit is exceeded."""

    code: ErrorCode = "limit_exceeded"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def build_row_error(
    problem: str, rows: pl.DataFrame, hint: str, count: int | None = None
) -> DataError:
    """Return an error with the count of `rows` and the first `MAX_EXAMPLE_ROWS` of them."""
    examples = "\n".join(
        "  " + ", ".join(f"{name}={_format_value(value)}" for name, value in row.items())
        for row in rows.head(MAX_EXAMPLE_ROWS).iter_rows(named=True)
    )
    total = rows.height if count is None else count
    return DataError(
        f"{problem}: {format_count(total, 'row')}, such as\n{examples}",
        hint,
        code="invalid_rows",
        summary=problem,
    )


def _format_value(value: object) -> str:
    if value is None:
        return "null"
    return repr(value[:60]) if isinstance(value, str) else str(value)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        formatted_choices = ", ".join(map(repr, choices))
        raise ArgumentError(f"`{name}` must be one of {formatted_choices}, not {value!r}")
