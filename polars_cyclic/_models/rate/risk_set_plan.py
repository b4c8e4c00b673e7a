"""Risk-set sums as a Polars plan: entries less exits, by group-by and running sum."""

from collections.abc import Sequence

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._models.rate.risk_sums import LOG_BAND_WIDTH

_VECTOR = pl.List(pl.Float64)
_POSITION = ["type_index", "at"]


def plan_risk_sums(changes: pl.LazyFrame, betas: Array, labels: Sequence[str]) -> pl.LazyFrame:
    """Return `labels`, the event counts and the risk-set sums at each time with events.

    Each row of `changes` has a `type_index` and a position `at`. It is either a spell, whose
    `copies` at risk change just after `at`, with `weight`, `offset` and the columns `z0`, `z1`,
    ...; or `events` and `weighted_events`, with `labels`. `betas` has one row, or one per type.
    """
    # The row index keeps the two filters above the cache, so that `changes` is read once.
    changes = changes.cache().with_row_index()
    events = (
        changes.drop_nulls("events")
        .group_by(_POSITION)
        .agg(pl.sum("events", "weighted_events"), pl.first(*labels))
        .sort(_POSITION)
    )
    sums = _accumulate_changes(changes.drop_nulls("copies"), betas)
    return _join_preceding(events, sums, ["type_index"], allow_exact_matches=False)


def _accumulate_changes(spells: pl.LazyFrame, betas: Array) -> pl.LazyFrame:
    """Return `at_risk`, `s0`, `s1` and `s2` just after each position at which they change."""
    column_count, band = betas.shape[1], ["type_index", "band"]
    z = [pl.col(f"z{i}") for i in range(column_count)]
    terms = (column * _select_by_type(beta) for column, beta in zip(z, betas.T, strict=True))
    risk = pl.col("risk") * pl.col("copies")
    moments = {"at_risk": pl.col("copies"), "s0": risk}
    for i in range(column_count):
        moments[f"s1_{i}"] = risk * z[i]
        moments |= {f"s2_{i}_{j}": risk * z[i] * z[j] for j in range(i + 1)}
    # As in the fit, risks are summed in bands of similar size, and an empty band adds exactly 0.
    running = (
        spells.with_columns(risk=sum(terms, pl.col("offset")).exp() * pl.col("weight"))
        .with_columns(band=(pl.col("risk").log() / LOG_BAND_WIDTH).round(), **moments)
        .group_by(*band, "at")
        .agg(pl.sum(*moments))
        .sort("at")
        .with_columns(pl.col(*moments).cum_sum().over(band))
        .cache()
    )
    positions = running.select(_POSITION).unique()
    positions = positions.join(running.select(band).unique(), "type_index").sort("at")
    s2 = [f"s2_{max(i, j)}_{min(i, j)}" for i in range(column_count) for j in range(column_count)]
    return (
        _join_preceding(positions, running, band, allow_exact_matches=True)
        .filter(pl.col("at_risk") > 0)
        .group_by(_POSITION)
        .agg(pl.sum(*moments))
        .sort(_POSITION)
        .select(
            *_POSITION,
            "at_risk",
            "s0",
            s1=pl.concat_list("^s1_.*$") if z else pl.lit([], _VECTOR),
            s2=pl.concat_arr(s2).reshape((-1, column_count, column_count)).cast(pl.List(_VECTOR))
            if z
            else pl.lit([], pl.List(_VECTOR)),
        )
    )


def _join_preceding(
    left: pl.LazyFrame, right: pl.LazyFrame, by: list[str], *, allow_exact_matches: bool
) -> pl.LazyFrame:
    """Join on the last preceding `at`, by which both frames are sorted within `by`."""
    return left.join_asof(
        right, on="at", by=by, allow_exact_matches=allow_exact_matches, check_sortedness=False
    )


def _select_by_type(values: Array) -> pl.Expr:
    if len(values) == 1:
        return pl.lit(values.item())
    return pl.col("type_index").replace_strict(range(len(values)), values, return_dtype=pl.Float64)
