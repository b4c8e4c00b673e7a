"""How many seal kits will twelve pumps need next year? They wear out, and fail more in winter."""

from datetime import date

import numpy as np
import polars as pl

import polars_cyclic as cy


def simulate_pumps():
    """Return a table of pumps and a log of their failures, from known parameters."""
    log = cy.simulate(
        pl.DataFrame({"id": [f"P{n:02}" for n in range(1, 13)], "coastal": [True, False] * 6}),
        cycle="1y",
        cycles=8,
        start=date(2019, 1, 1),
        rate=3.0,
        effects={"coastal": np.log(1.6)},
        shape=1.6,
        season=lambda phase: np.exp(0.5 * np.cos(2 * np.pi * (phase - 0.04))),
        entry=0.7,
        new_at_entry=True,
    )
    pumps = log.exposure.select("coastal", pump="id", installed="start")
    return pumps, log.events.select(pump="id", failed="time")


def main():
    pumps, failures = simulate_pumps()
    history = failures.cyclic.events(
        id="pump", time="failed", exposure=pumps, start="installed", stop=date(2026, 12, 31)
    )
    winter, ageing = cy.Cosinor("failed", "1y"), {"origin": "installed", "unit": "1y"}
    fit = history.fit_intensity(["coastal", winter], **ageing)
    print(fit)
    print(fit.peaks().head(2).select("quantity", "when", "when_low", "when_high"))

    print("\nAre both wear-out and the season needed, and do they fit?")
    wear = history.fit_intensity("coastal", **ageing)
    season = history.fit_intensity(["coastal", winter], baseline="constant")
    print(cy.compare(both=fit, wear=wear, season=season).select("model", "aic", "delta_aic"))
    print(fit.goodness_of_fit())

    print("\nFailures in 2027, by quarter")
    next_year = {"start": date(2027, 1, 1), "stop": date(2027, 12, 31), "by": []}
    quarters = fit.predict(pumps, every="1q", **next_year)
    print(quarters.select("period", pl.col("estimate").round(1), "pred_low", "pred_high"))
    # The upper end of a 90% interval is exceeded in one year of twenty.
    total = fit.predict(pumps, level=0.9, **next_year).row(0, named=True)
    print(f"Expect {total['estimate']:.0f}. Stock {total['pred_high']:.0f} kits to be 95% sure.")


if __name__ == "__main__":
    main()
