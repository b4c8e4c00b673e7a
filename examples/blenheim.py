"""Su and Lin's analysis of fires around Blenheim, New Zealand, 2004-2007.

Usage: python examples/blenheim.py completedata.txt

The data are the New Zealand Fire Service's, through Wang et al. (2012), Annals of Applied
Statistics, and github.com/ChienLinSu/SL_Recurrent_Cyclic.
"""

import sys
from datetime import date, timedelta

import polars as pl

import polars_cyclic as cy

TERMS = ["urban", "alarm", "hot", "cigarette", "outdoor"]
YEARS = cy.Cycle.at([0, 366, 731, 1096, 1461, 1827])
DAY_ZERO = date(2003, 12, 31)
RADII = [0.01, 2.0, 5.0]  # in the unit of x and y; the first makes areas independent


def assign_grid_cell(name: str, quantiles: list[float]) -> pl.Expr:
    """Count the quantiles at or below each value. The maximum gets null, as in the paper."""
    value = pl.col(name)
    cuts = sum(value >= value.quantile(quantile, "linear") for quantile in quantiles)
    return pl.when(value < value.max()).then(cuts)


def load_fires(path: str) -> pl.DataFrame:
    """Read structure and vegetation fires, and locate them in the paper's grid of 30 areas."""
    fires = pl.read_csv(path, separator="\t", null_values="NA", infer_schema_length=None)
    return fires.select(
        area=assign_grid_cell("x", [0.2, 0.4, 0.6, 0.8]) * 6
        + assign_grid_cell("y", [0.15, 0.3, 0.5, 0.6, 0.8])
        + 1,
        type=pl.col("firetype").replace_strict({1: "structure", 3: "vegetation"}, default=None),
        date=pl.date("year", 1, 1) + pl.duration(days=pl.col("day") - 1),
        x=pl.col("x"),
        y=pl.col("y"),
        urban=pl.col("urban") == 1,
        alarm=pl.col("alarm") == 1,
        hot=pl.col("heatsource") == 5,
        cigarette=pl.col("heatsource") == 7,
        outdoor=pl.col("objignited") == 7,
    ).with_columns(pl.col(TERMS).cast(pl.Int8))


def build_paper_intervals(fires: pl.DataFrame) -> pl.DataFrame:
    """End an interval at each fire, with that fire's attributes as covariates, as in the paper.

    This omits the time after each area's last fire, and second fires on one day. It
    reproduces the tables, and is not an analysis to recommend.
    """
    stop = (pl.col("date") - DAY_ZERO).dt.total_days()
    rows = fires.drop_nulls().with_columns(stop=stop, event=1).sort("stop", maintain_order=True)
    rows = rows.with_columns(start=pl.col("stop").shift(fill_value=0).over("area", "type"))
    return rows.filter(pl.col("stop") > pl.col("start"))


def main(path: str) -> None:
    fires = load_fires(path)
    rows = build_paper_intervals(fires)
    heat = (
        pl.when(pl.col("hot") == 1)
        .then(pl.lit("hot"))
        .when(pl.col("cigarette") == 1)
        .then(pl.lit("cigarette"))
        .otherwise(pl.lit("other"))
    )
    rows = rows.with_columns(heat=heat.cast(pl.Enum(["other", "hot", "cigarette"])))
    history = cy.Cyclic(rows).intervals(
        id="area", start="start", stop="stop", event="event", type="type"
    )

    print("Table 4: events, exposure in days, and annual rates")
    for name in ("urban", "alarm", "heat", "outdoor"):
        print(
            history.rate_table(name, per=365, variance="model").select(
                "type", name, "events", "exposure", "rate", "p_value"
            )
        )

    print("\nTable 5")
    cyclic, calendar = (
        history.fit_rate(TERMS, cycle=cycle, ties="efron", variance="robust")
        for cycle in (YEARS, None)
    )
    print(cyclic.coefficients().select("type", "term", "estimate", "std_error", "p_value"))

    print("\nFigure 3: the cyclic baseline, and each year's own, after 90, 180, 270 and 365 days")
    gaps = [90, 180, 270, 365]
    baselines = cyclic.baseline(gaps).select("type", "gap", cyclic="estimate")
    last_day = rows.group_by("type").agg(pl.col("stop").max())["stop"].min()
    for year, renewal in enumerate(YEARS.renewals[:4], 2004):
        year_baseline = calendar.baseline([min(renewal + gap, last_day) for gap in [0, *gaps]])
        increase = year_baseline.select(
            pl.col("estimate") - pl.col("estimate").first().over("type"), "time"
        )
        baselines = baselines.with_columns(
            increase.filter(pl.col("time") > renewal)["estimate"].alias(str(year))
        )
    print(baselines)

    print("\nFigure 4: cumulative fires per area in 2008, by quarter")
    areas = pl.DataFrame({"urban": [0, 1]}).with_columns(**dict.fromkeys(TERMS[1:], 0))
    quarters = areas.join(pl.DataFrame({"days": [91, 182, 274, 366]}), how="cross").sort(
        "urban", "days"
    )
    windows = quarters.with_columns(start=1461, stop=1461 + pl.col("days"))
    forecast = cyclic.predict(windows, method="model")
    print(
        forecast.sort("type", maintain_order=True).select(
            "type", "urban", "days", "estimate", "std_error"
        )
    )

    print("\nThe whole log, with every area observed throughout")
    log = fires.drop_nulls("area")
    areas = log.group_by("area").agg(pl.col("x", "y").mean(), urban=pl.col("urban").mean() > 0.5)
    history = cy.Cyclic(log.drop_nulls("type")).events(
        id="area",
        time="date",
        type="type",
        exposure=areas,
        start=DAY_ZERO + timedelta(1),
        stop=date(2007, 12, 31),
    )
    fit = history.fit_rate(["urban"], cycle="1y")
    print(fit)
    forecast = fit.predict(areas, by="urban", start=date(2008, 1, 1), stop=date(2008, 12, 31))
    print(forecast.select("urban", "type", "estimate", "std_error", "pred_low", "pred_high"))

    print("\nThe effect of urban, allowing for correlation between areas within a radius")
    tables = [
        history.fit_rate(["urban"], cycle="1y", cluster=cy.Spatial("x", "y", radius=radius))
        .coefficients()
        .select("type", "estimate", "std_error", "p_value", radius=radius)
        for radius in RADII
    ]
    print(pl.concat(tables).sort("type", "radius"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with pl.Config(tbl_rows=20, float_precision=3, tbl_hide_dataframe_shape=True):
        main(sys.argv[1])
