"""What a backtest needs from its data, and the model that it refits."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.covariates import Covariate, Factor, Interaction, get_covariate_name
from polars_cyclic._design.design import Design
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle


class BacktestData(Protocol):
    """An event history, or the rows of a regression. Times are ticks, and windows are (a, b]."""

    @property
    def axis(self) -> TimeAxis: ...

    @property
    def span(self) -> tuple[Any, Any]:
        """The first and last observed tick."""

    @property
    def event_types(self) -> tuple[Any, ...] | None: ...

    @property
    def has_count_response(self) -> bool: ...

    def tabulate_totals(self, edges: Array, groups: Mapping[str, pl.Expr]) -> pl.DataFrame:
        """Return `groups`, `type_index`, `bin`, `observed` and `exposure`, where it is positive."""

    def select_rows(self, start: Any, stop: Any) -> pl.DataFrame:
        """Return the rows to predict for in this window."""

    def select_past_values(self, origin: Any, columns: Mapping[str, pl.Expr]) -> pl.DataFrame:
        """Return the distinct values of `columns` up to `origin`."""

    def truncate(self, origin: Any) -> Any:
        """Return the input of a fit that knows nothing after `origin`."""

    def get_window_arguments(self, every: Cycle) -> dict[str, Any]:
        """Return the arguments by which `predict` splits the result of `select_rows`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BacktestModel:
    """A public fit method with its arguments."""

    fit: Callable[..., Any]
    """Takes the result of `BacktestData.truncate`, the covariates and `fit_options`."""
    covariates: Sequence[Covariate]
    fit_options: Mapping[str, Any]
    predict_options: Mapping[str, Any]

    @property
    def design(self) -> Design:
        return Design.from_covariates(self.covariates, self.fit_options.get("shared", ()))

    def fit_to(self, data: Any, by: Sequence[str] = ()) -> Any:
        return self.fit(data, self.covariates, by=list(by) or None, **self.fit_options)

    def drop_terms(self, names: Collection[str]) -> BacktestModel:
        """Return the model without these main effects, and with all others that it implied."""
        options, shared = dict(self.fit_options), self.fit_options.get("shared", ())
        listed_names = set(map(get_covariate_name, [*self.covariates, *shared]))

        def iter_remaining(covariate: Covariate) -> Iterator[Covariate]:
            implied: Sequence[Covariate] = ()
            if isinstance(covariate, Interaction):
                terms = Design.from_covariates([covariate]).terms
                if not any(term.name in names for term in terms):
                    yield covariate
                    return
                implied = covariate.terms
            elif get_covariate_name(covariate) not in names:
                if isinstance(covariate, Basis) and covariate.by in names:
                    covariate = covariate.replace(by=None)
                yield covariate
            elif isinstance(covariate, Basis) and covariate.by:
                implied = [Factor(covariate.by)]
            for term in implied:
                if (name := get_covariate_name(term)) not in listed_names:
                    listed_names.add(name)
                    yield from iter_remaining(term)

        covariates = [term for item in self.covariates for term in iter_remaining(item)]
        if shared:
            options["shared"] = [term for item in shared for term in iter_remaining(item)]
        return replace(self, covariates=covariates, fit_options=options)
