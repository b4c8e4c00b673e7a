from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy


@pytest.mark.parametrize("cluster", [None, "shop"])
def test_periods_match_totals_by_column(cluster):
    days = pl.date_range(date(2021, 1, 1), date(2024, 12, 31), eager=True)
    sales = pl.DataFrame({"day": days}).join(pl.DataFrame({"shop": [1, 2, 3]}), how="cross")
    generator = np.random.default_rng(0)
    shocks = generator.gamma(10, 0.1, 49)[np.arange(sales.height) // 90]
    sales = sales.with_columns(y=generator.poisson(50 * shocks * sales["shop"].to_numpy()))
    fit = sales.cyclic.fit_glm("y", [cy.Cosinor("day", "1y")], family="poisson", cluster=cluster)
    rows = sales.tail(300).with_columns(month=pl.col("day").dt.truncate("1mo")).reverse()
    table, expected = fit.predict(rows.lazy(), every="1mo").collect(), fit.predict(rows, by="month")
    assert_frame_equal(
        table.select(pl.exclude("^cumulative_.*$")), expected.rename({"month": "period"})
    )
    running = table.select("^cumulative_.*$").rename(lambda name: name.removeprefix("cumulative_"))
    assert_frame_equal(
        running[2], fit.predict(rows.filter(pl.col("month") <= table["period"][2]), by=[])
    )


@pytest.mark.parametrize(("closed", "periods"), [(None, [-24, 0, 24]), ("left", [0, 24])])
def test_numeric_periods_follow_closed(closed, periods):
    rows = pl.DataFrame({"hour": range(48), "y": [1, 2, 4] * 16})
    fit = rows.cyclic.fit_glm("y", [cy.Cosinor("hour", 24)], family="poisson")
    assert fit.predict(rows, every=24, closed=closed)["period"].to_list() == periods
