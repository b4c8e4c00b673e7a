"""The levels of a category, and the validation of text that would give wrong levels."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_cyclic._design.variable import build_cast_hint
from polars_cyclic._errors import DataError
from polars_cyclic._execution.session import collect_query
from polars_cyclic._limits import Limit

type CategoryRole = Literal["covariate", "type", "label"]

_MAX_VALIDATED_LEVELS = 5_000
_MISSING_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "none", "-", ".", "?", ""}
_FLAG_WORDS = {"true", "false", "yes", "no", "y", "n", "t", "f"}


@dataclass(frozen=True, kw_only=True)
class TextIssue:
    message: str
    hint: str
    levels: Sequence[str] = ()
    """The invalid values; empty if the whole column is invalid."""


def collect_levels(
    frame: pl.DataFrame | pl.LazyFrame,
    key: str,
    name: str,
    limit: Limit,
    validation_role: CategoryRole | None,
) -> pl.Series:
    """Return the distinct values of the column `key`: in an Enum's order, or else sorted."""
    hint = f"is {name!r} an id or a number? If not, merge its rare values"
    # The first rows reveal an id column without collecting all its distinct values.
    if isinstance(frame, pl.DataFrame):
        levels = frame.get_column(key).head(20_000).drop_nulls().unique()
    else:
        levels = collect_query(frame.select(key).drop_nulls().head(20_000).unique(), frame)[key]
    if len(levels) <= limit.maximum and (isinstance(frame, pl.LazyFrame) or frame.height > 20_000):
        values = frame.lazy().select(key).drop_nulls()
        # For a few levels, comparisons are faster than hashing.
        has_few_levels = levels.dtype == pl.String and 0 < len(levels) <= 4
        others = (
            values.filter(*(pl.col(key) != level for level in levels)) if has_few_levels else values
        )
        levels = pl.concat([levels, collect_query(others.unique(), frame).to_series()]).unique()
    dtype = levels.dtype
    levels = (levels.cast(pl.String) if dtype == pl.Categorical else levels).sort()
    if validation_role is not None:
        validate_text_levels(levels, dtype, name, validation_role)
    limit.check_count(len(levels), hint)
    return levels


def validate_text_levels(
    levels: pl.Series, dtype: pl.DataType, name: str, role: CategoryRole
) -> None:
    if issue := next(iter_text_issues(levels, dtype, name, role), None):
        raise DataError(issue.message, issue.hint)


def iter_text_issues(
    levels: pl.Series, dtype: pl.DataType, name: str, role: CategoryRole
) -> Iterator[TextIssue]:
    """Yield issues for numbers as text, blanks, and variant spellings after the first.

    The levels of an Enum are explicit, and are not validated.
    """
    if dtype not in (pl.String, pl.Categorical):
        return
    enum_hint = f"if these are really the categories, cast {name!r} to a pl.Enum that lists them"
    spellings: dict[str, list[str]] = {}
    for level in levels.head(_MAX_VALIDATED_LEVELS):
        spellings.setdefault(_normalize_text(level), []).append(level)
    non_missing = [normalized for normalized in spellings if normalized not in _MISSING_MARKERS]
    numeric = [
        normalized for normalized in non_missing if not normalized.strip("0123456789.,+-e%$€£' ")
    ]
    numeric = [normalized for normalized in numeric if any(map(str.isdigit, normalized))]
    if dtype == pl.String and numeric and 2 * len(numeric) >= len(non_missing):
        others = [
            level for normalized in spellings.keys() - numeric for level in spellings[normalized]
        ]
        examples = _format_levels(
            [*sorted(others)[:3], *(spellings[normalized][0] for normalized in numeric)]
        )
        hint = build_cast_hint(name, "Float64" if role == "covariate" else "Int64")
        hint += "; if they are categories, cast them to pl.Categorical"
        yield TextIssue(message=f"{name!r} holds numbers as text ({examples})", hint=hint)
        if others:
            yield TextIssue(
                message=f"{name!r} has text among its numbers", hint=hint, levels=others
            )
        return
    if role == "label" and non_missing and set(non_missing) <= _FLAG_WORDS:
        yield TextIssue(
            message=f"{name!r} holds flags as text ({_format_levels(levels.to_list())}), "
            "which would be types",
            hint=f"give a Boolean, such as event=pl.col({name!r}) == {levels[-1]!r}",
        )
    if blank := spellings.pop("", None):
        yield TextIssue(
            message=f"{name!r} has blank text",
            hint="fill the blanks in, or make them null",
            levels=blank,
        )
    markers = _MISSING_MARKERS | ({"0"} if role == "label" and dtype == pl.String else set())
    marker_levels = [
        level
        for normalized in spellings
        if normalized in markers
        for level in spellings[normalized]
    ]
    if marker_levels and role != "covariate":
        yield TextIssue(
            message=f"{name!r} has marks of a missing value ({_format_levels(marker_levels)}), "
            "which would be types",
            hint=f"make them null, as pl.scan_csv(..., null_values={marker_levels[0]!r}) does; "
            + enum_hint,
            levels=marker_levels,
        )
    for variants in spellings.values():
        if len(variants) > 1:
            yield TextIssue(
                message=f"{name!r} spells one value in several ways: "
                + ", ".join(map(ascii, variants)),
                hint=f"use pl.col({name!r}).cast(pl.String).str.normalize('NFKC')"
                f".str.strip_chars(' .').str.to_lowercase(); {enum_hint}",
                levels=variants[1:],
            )


def _normalize_text(level: str) -> str:
    words = " ".join(unicodedata.normalize("NFKC", level).casefold().split())
    visible = "".join(filter(str.isprintable, words))
    return visible.rstrip(". ") or visible


def _format_levels(levels: Sequence[str]) -> str:
    return ", ".join(map(repr, levels[:5]))
