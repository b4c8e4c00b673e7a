"""Validating the arguments of `fit_glm`, and fitting the model."""

from dataclasses import replace
from typing import Literal

import polars as pl

from polars_cyclic._data.clustering import IntoCluster, parse_cluster
from polars_cyclic._data.glm_dataset import open_glm_dataset, require_variation
from polars_cyclic._data.model_columns import FamilyName, GLMColumns
from polars_cyclic._design.design import Covariates, Design
from polars_cyclic._design.selection import find_aic_terms, select_knots
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._frames import IntoColumn
from polars_cyclic._inference.covariance import Variance, validate_variance
from polars_cyclic._models.glm.family import FAMILIES
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.glm.inference import compute_glm_inference
from polars_cyclic._models.glm.objective_setup import open_glm_objective
from polars_cyclic._models.glm.residual_series import require_known_cycles


def build_glm_columns(
    response: IntoColumn,
    covariates: Covariates,
    *,
    family: FamilyName = "binomial",
    trials: IntoColumn | None = None,
    strata: IntoColumn | None = None,
    cluster: IntoCluster = None,
    weights: IntoColumn | None = None,
    offset: IntoColumn | None = None,
    penalty: Literal["firth"] | None = None,
) -> GLMColumns:
    """Validate the arguments of `fit_glm` that define the model."""
    require_choice("family", family, FAMILIES)
    require_choice("penalty", penalty, (None, "firth"))
    columns = GLMColumns(
        design=Design.from_covariates(covariates),
        family=family,
        response=Variable.from_source(response),
        trials=Variable.from_optional_source(trials),
        strata=Variable.from_optional_source(strata),
        weights=Variable.from_optional_source(weights),
        offset=Variable.from_optional_source(offset),
        penalty=penalty,
        **parse_cluster(cluster),
    )
    _validate_combination(columns)
    # Forecasts and cross-validation take one grouping: the first variable, or the location.
    return replace(columns, cluster=columns.cluster or columns.first_key)


def _validate_combination(columns: GLMColumns) -> None:
    family, terms = columns.family, columns.design.terms
    is_penalised = any(term.basis and term.basis.is_penalised for term in terms)
    if columns.trials and family != "binomial":
        raise ArgumentError(
            f"`trials` belongs to the binomial family, not the {family}",
            "give an exposure as offset=pl.col(...).log()",
        )
    if family == "quasipoisson" and find_aic_terms(columns.design):
        raise ArgumentError(
            'knots="aic" needs a likelihood, and the quasipoisson family has none',
            'give the number of knots, or use family="negative_binomial"',
        )
    if is_penalised and find_aic_terms(columns.design):
        raise ArgumentError(
            'knots="aic" cannot be combined with a penalised spline', "give both terms a penalty"
        )
    if columns.penalty and family not in ("binomial", "poisson"):
        raise ArgumentError(f'penalty="firth" needs the binomial or poisson family, not {family}')
    if columns.penalty and (is_penalised or columns.strata):
        raise ArgumentError('penalty="firth" cannot be combined with strata or a penalised spline')
    if columns.strata and family not in ("poisson", "quasipoisson"):
        raise ArgumentError(
            f"`strata` needs the poisson or quasipoisson family, not {family}",
            'with one case in each set, family="poisson" is conditional logistic regression',
        )
    if columns.strata and not terms:
        raise ArgumentError(
            "a fit with `strata` has no intercept, and needs at least one covariate"
        )


def fit_glm(
    frame: pl.DataFrame | pl.LazyFrame, columns: GLMColumns, variance: Variance
) -> FittedGLM:
    validate_variance(variance)
    if variance in ("robust", "jackknife"):  # a stratum's rows are dependent, given their total
        columns = replace(columns, cluster=columns.cluster or columns.strata)
    with open_glm_dataset(frame, columns, columns.design, variance, "fit_glm") as dataset:
        require_variation(dataset)
        _require_unpenalised_interactions(dataset.design)

        def compute_aic(candidate: Design) -> float:
            with open_glm_objective(dataset, candidate) as objective:
                return objective.compute_aic(objective.maximize())

        design, candidates = select_knots(
            dataset.fit_default_knots(), dataset.count_knot_selection_positions(), compute_aic
        )
        with open_glm_objective(dataset, design) as objective:
            solution = objective.maximize()
            require_known_cycles(objective, solution)
            estimates, predictor, statistics = compute_glm_inference(objective, solution, variance)
    return FittedGLM(
        design=predictor.design,
        estimates=estimates,
        event_types=None,
        statistics=statistics,
        offset=columns.offset,
        columns=columns,
        predictor=predictor,
        candidates=candidates,
        totals=(dataset.totals.total_weight, dataset.totals.response, dataset.totals.trials),
        source=dataset.source,
    )


def _require_unpenalised_interactions(design: Design) -> None:
    components = {name for term in design.terms for name in term.components}
    for term in design.terms:
        if term.name in components and term.basis and term.basis.is_penalised:
            raise ArgumentError(
                f"{term.name} has a penalty, which does not extend to its interaction",
                "for a curve in each group, give the spline by=",
            )
