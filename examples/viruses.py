"""Lusa and Ahlin's (2020) Table 1: five seasonal models of seven respiratory viruses.

Run `python examples/viruses.py path/to/viruses.csv`. The file has a row per patient, with `week`
and a 0/1 column per virus. The data are from Horton et al. (2017), PLOS ONE 12(7): e0180954.
"""

import sys

import polars as pl

import polars_cyclic as cy

YEAR = cy.Cycle(52, origin=1)  # week 53 is week 1 again
MODELS = {
    "RCS": cy.RCS("week", knots="aic"),
    "periodic RCS": cy.PeriodicRCS("week", YEAR, knots="aic"),
    "periodic CS": cy.PeriodicCS("week", YEAR, knots="aic"),
    "cosinor": cy.Cosinor("week", YEAR),
    "cosinor (2h)": cy.Cosinor("week", YEAR, harmonics=2),
}


def build_table_one(path, repeats=10):
    """Return a row per virus and model. AIC selects the knots again in every fold."""
    patients = pl.read_csv(path, infer_schema_length=None)
    rows = []
    for virus in patients.drop("week").columns:
        tested = patients.select("week", virus).drop_nulls()
        for name, term in MODELS.items():
            fit = tested.cyclic.fit_glm(virus, [term])
            measures = fit.cross_validate(folds=10, repeats=repeats).select(
                virus=pl.lit(virus),
                model=pl.lit(name),
                parameters=fit.coefficients().height - 1,
                knots=pl.lit(fit.candidates().filter("chosen")["knots"].max(), pl.Int64),
                brier="brier",
                c_index="c_index",
                intercept="calibration_intercept_joint",
                slope="calibration_slope",
            )
            rows.append(measures)
    return pl.concat(rows)


def main(path):
    with pl.Config(tbl_rows=-1, tbl_cols=-1, float_precision=3, tbl_hide_dataframe_shape=True):
        print(build_table_one(path))
        rsv = pl.scan_csv(path, infer_schema_length=None).drop_nulls(["week", "RSV"])
        peaks = rsv.cyclic.fit_glm("RSV", [MODELS["periodic CS"]]).peaks().head(2)
        print("The weeks in which RSV is most and least common:")
        print(peaks.select("quantity", "when", "when_low", "when_high"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
