"""Choosing how a hypothesis is tested: from the estimates, from saved results, or by a refit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

from polars_cyclic._data.glm_dataset import GLMSource
from polars_cyclic._design.design import Covariate
from polars_cyclic._errors import require_choice
from polars_cyclic._inference.covariance import Variance
from polars_cyclic._inference.tables import HypothesisTest
from polars_cyclic._models.fitted_model import FittedModel, create_missing_data_error
from polars_cyclic._models.glm.hypotheses import (
    METHODS,
    CoefficientHypothesis,
    GLMHypothesis,
    SeasonalHypothesis,
    TestMethod,
    TestResults,
    remove_penalties,
    run_likelihood_tests,
)
from polars_cyclic._models.glm.support import DesignSupport


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMTester:
    model: FittedModel
    support: DesignSupport
    source: GLMSource | None
    saved_results: Mapping[SeasonalHypothesis, TestResults]
    has_selected_knots: bool
    is_firth: bool

    def test_covariates(
        self, covariates: Sequence[Covariate], method: TestMethod
    ) -> HypothesisTest:
        require_choice("method", method, METHODS)
        hypothesis = CoefficientHypothesis(model=self.model, covariates=covariates)
        contrasts = self.model.build_contrasts(covariates)
        if not self._needs_refit(hypothesis) and (method == "wald" or not len(contrasts)):
            return self.model.estimates.run_wald_test(contrasts)
        (results,) = self._refit_hypotheses(
            [hypothesis], f"test(method={method!r})", uses_fixed_knots=False
        )
        return results[METHODS.index(method)]

    def test_season(
        self, hypothesis: SeasonalHypothesis, method: TestMethod | None
    ) -> HypothesisTest:
        require_choice("method", method, (None, *METHODS))
        estimates = self.model.estimates
        if method is None:
            is_exact = estimates.variance_name == "model" and math.isinf(estimates.df)
            method = "wald" if not is_exact else "lrt" if self.is_firth else "score"
        if method == "wald" and not (self.has_selected_knots or self._needs_refit(hypothesis)):
            return estimates.run_wald_test(hypothesis.build_contrasts(self.model.design, estimates))
        results = self.saved_results.get(hypothesis)
        if results is None:
            (results,) = self._refit_hypotheses(
                [hypothesis], "this test", uses_fixed_knots=self.has_selected_knots
            )
        return HypothesisTest(*results[METHODS.index(method)])

    def run_seasonal_tests(self) -> tuple[tuple[SeasonalHypothesis, TestResults], ...]:
        """Test each periodic term and all together, for flatness and for parallel groups."""
        periodic = [term for term in self.model.design.terms if term.basis and term.basis.cycle]
        hypotheses = []
        for compares_groups in (False, True):
            names = tuple(term.name for term in periodic if term.levels or not compares_groups)
            hypotheses += [
                SeasonalHypothesis(terms=terms, compares_groups=compares_groups)
                for terms in dict.fromkeys([names, *((name,) for name in names)])
                if terms
            ]
        if not hypotheses:
            return ()
        results = self._refit_hypotheses(
            hypotheses, "save()", uses_fixed_knots=self.has_selected_knots
        )
        return tuple(zip(hypotheses, results, strict=True))

    def _refit_hypotheses(
        self, hypotheses: Sequence[GLMHypothesis], call: str, *, uses_fixed_knots: bool
    ) -> list[TestResults]:
        """A test of a term whose flexibility the data selected would exceed its nominal size."""
        if self.source is None:
            raise create_missing_data_error(call)
        variance, results = cast(Variance, self.source.reader.variance), []
        with self.source.reopen_dataset("test", use_retained=True) as dataset:
            base = dataset.fit_default_knots() if uses_fixed_knots else self.model.design
            for names, group in groupby(hypotheses, self._list_penalised_terms):
                design = remove_penalties(dataset, base, names)
                estimates = self.model.estimates if design is self.model.design else None
                results += run_likelihood_tests(dataset, design, list(group), variance, estimates)
        return results

    def _list_penalised_terms(self, hypothesis: GLMHypothesis) -> list[str]:
        terms = (term for term in self.model.design.terms if term.basis and term.basis.is_penalised)
        return [term.name for term in terms if term.name in hypothesis.terms]

    def _needs_refit(self, hypothesis: GLMHypothesis) -> bool:
        """Return whether even a Wald test needs more than the fit's estimates."""
        boundary_count = self.support.count_boundary_levels(hypothesis.omitted_terms)
        return bool(boundary_count or self._list_penalised_terms(hypothesis))
