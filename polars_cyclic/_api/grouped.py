"""The public `GroupedFit`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, overload

import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._api.glm_fit import GLMFit
from polars_cyclic._api.group_dispatch import GroupDispatcher
from polars_cyclic._api.history_argument import HistoryLike
from polars_cyclic._api.summary import Summary, summarize_groups
from polars_cyclic._data.groups import AnyFrame, GroupKey
from polars_cyclic._data.history_spec import Closed, TimeBound
from polars_cyclic._design.design import Covariate
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import FrameLike, normalize_names
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._models.fitted_model import build_coefficient_table
from polars_cyclic._models.intensity.baseline_parameters import BaselineForm
from polars_cyclic._models.intensity.fitted_model import RateTimes
from polars_cyclic._models.periodic_curves import SeasonTerm
from polars_cyclic._models.rate.proportionality import Transform
from polars_cyclic._prediction.anomalies import control_false_discoveries
from polars_cyclic._prediction.methods import Method
from polars_cyclic._serialization.files import File
from polars_cyclic._time.cycle import IntoCycle
lazy from polars_cyclic._serialization.models import save_model


@dataclass(frozen=True, eq=False, repr=False)
class GroupedFit[F: Fit]:
    """One fit for each group, from `by=` of `fit_rate`, `fit_intensity` or `fit_glm`.

    `fits[key]` is one group's fit, where `key` is a value, or a tuple for several columns.
    Iteration yields the keys of the fitted groups in sorted order.

    A method that stacks a result calls the method of that name on every group's fit, and
    concatenates the frames after the `by` columns. It takes that method's parameters, and raises
    its errors with the group's key. A method or an option that the model lacks raises
    `ArgumentError`.

    Examples
    --------
    >>> import polars as pl
    >>> import polars_cyclic as cy
    >>> sites = pl.DataFrame({"site": ["east", "west"] * 20})
    >>> fits = cy.simulate(sites).history().fit_rate(cycle=1, by="site")
    >>> list(fits), fits.statistics()["subjects"].to_list()
    (['east', 'west'], [20, 20])
    >>> type(fits["east"]).__name__
    'RateFit'
    """

    _model: FittedGroups[Any]
    _fit_class: type[F]

    @cached_property
    def _dispatcher(self) -> GroupDispatcher[F]:
        return GroupDispatcher(groups=self._model, fit_class=self._fit_class)

    def __getitem__(self, key: Hashable) -> F:
        group_key = key if isinstance(key, tuple) else (key,)
        if key not in self:
            causes = (
                error for failed_key, error in self._model.failures if failed_key == group_key
            )
            raise ArgumentError(f"there is no fit for the group {key!r}", next(causes, None))
        return self._dispatcher.fits[group_key]

    def __contains__(self, key: object) -> bool:
        group_key = key if isinstance(key, tuple) else (key,)
        is_hashable = all(isinstance(value, Hashable) for value in group_key)
        return is_hashable and group_key in self._dispatcher.fits

    def __len__(self) -> int:
        return len(self._model.keys)

    def __iter__(self) -> Iterator[Any]:
        return (key if len(key) > 1 else key[0] for key in self._model.keys)

    def items(self) -> Iterator[tuple[Any, F]]:
        """Yield the key and the fit of each fitted group."""
        return zip(self, self._dispatcher.fits.values(), strict=True)

    def __repr__(self) -> str:
        return self._build_summary().format_text()

    def _repr_html_(self) -> str:
        return self._build_summary().format_html()

    def _build_summary(self) -> Summary:
        return summarize_groups(self._model, self._dispatcher.concat_tables)

    def failures(self) -> pl.DataFrame:
        """List the groups that could not be fitted.

        Returns
        -------
        DataFrame
            The `by` columns, then `error` (String), the message, and `code` (String), the
            error's `code`. A loaded model has only the first clause of each message.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"site": list("aaabb"), "calls": [1, 2, 4, 0, 0]})
        >>> rows.cyclic.fit_glm("calls", family="poisson", by="site").failures()["site"].to_list()
        ['b']
        """
        failures = self._model.failures
        columns = {
            "error": [error for _, error in failures],
            "code": [code for code, _ in self._model.failure_causes],
        }
        table = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
        return self._dispatcher.prepend_keys(
            [key for key, _ in failures], [1] * len(failures), table
        )

    @overload
    def predict(
        self,
        frame: pl.LazyFrame,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        time: str | None = None,
        method: Method | None = None,
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool | None = None,
        assume_survival: bool | None = None,
        total: bool = False,
        level: float = 0.95,
    ) -> pl.LazyFrame: ...
    @overload
    def predict(
        self,
        frame: FrameLike = None,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        time: str | None = None,
        method: Method | None = None,
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool | None = None,
        assume_survival: bool | None = None,
        total: bool = False,
        level: float = 0.95,
    ) -> pl.DataFrame: ...
    def predict(
        self,
        frame: FrameLike = None,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        time: str | None = None,
        method: Method | None = None,
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool | None = None,
        assume_survival: bool | None = None,
        total: bool = False,
        level: float = 0.95,
    ) -> Any:
        """Predict each row with the fit of its group.

        Parameters
        ----------
        frame : DataFrame or LazyFrame, optional
            Rows with the group columns and the covariates. An event model without covariates
            needs none, and then forecasts one subject of each group.
        by : str or list of str, optional
            Columns to sum the rows by, within each group. `[]` gives each group's total.
        start, stop, closed, every, time, method, history, time_covariates, drift, level
            As in the model's `predict`. `history` needs the group columns in its exposure.
        assume_survival : bool, optional
            As in an event model's `predict`.
        total : bool, default False
            For event models, sum over the event types and over the groups that `by` does not
            name, with joint bounds.

        Returns
        -------
        DataFrame or LazyFrame
            The columns of the model's `predict`; lazy for a LazyFrame. Rows keep the order of
            `frame`, and totals are sorted by group.

        Raises
        ------
        DataError
            If a row's group has no fit.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> sites = pl.DataFrame({"site": ["west", "east"] * 20})
        >>> fits = cy.simulate(sites).history().fit_rate(cycle=1, by="site")
        >>> fits.predict(sites.head(3), start=4, stop=5)["site"].to_list()
        ['west', 'east', 'west']
        >>> fits.predict(start=4, stop=5)["site"].to_list()
        ['east', 'west']
        """
        dispatcher = self._dispatcher
        options = {"start": start, "stop": stop, "closed": closed, "every": every, "drift": drift}
        options |= {"assume_survival": assume_survival}
        options |= {"time": time, "method": method, "time_covariates": time_covariates}
        if history is not None:
            dispatcher = dispatcher.bind_history(history)
        if total:
            return dispatcher.predict_total(frame, by=by, level=level, **options)
        predict = dispatcher.bind_method("predict", level=level, **options)
        if frame is None:
            if self._fit_class is GLMFit:
                raise ArgumentError("predict() of a GLM requires `frame`")
            return dispatcher.stack_results("predict", by=by, level=level, **options)
        if by is None:
            return dispatcher.map_rows(lambda key, rows: predict(key, frame=rows), frame)
        columns = list(dict.fromkeys([*self._model.by, *normalize_names(by)]))
        return dispatcher.map_groups(lambda key, rows: predict(key, frame=rows, by=columns), frame)

    def frailty(self, *, level: float = 0.95) -> pl.DataFrame:
        """Stack `frailty` over the groups."""
        return self._dispatcher.stack_results("frailty", level=level)

    def subject_effects(
        self, *, history: HistoryLike | None = None, level: float = 0.95
    ) -> pl.DataFrame:
        """Stack `subject_effects` over the groups."""
        dispatcher = self._dispatcher if history is None else self._dispatcher.bind_history(history)
        return dispatcher.stack_results("subject_effects", level=level)

    def detect_anomalies(
        self,
        history: HistoryLike,
        every: IntoCycle | None = "1d",
        by: str | Sequence[str] | None = None,
        *,
        fdr: float = 0.05,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Stack `detect_anomalies` over the groups, with one false-discovery rate for all rows."""
        dispatcher = self._dispatcher.bind_history(history)
        columns = [name for name in normalize_names(by) if name not in self._model.by]
        detect = dispatcher.bind_method("detect_anomalies", by=columns, level=level)
        tables = {key: detect(key, every=every) for key in dispatcher.histories}
        return control_false_discoveries(dispatcher.concat_tables(tables), fdr)

    def save(self, path: File, *, include_subjects: bool = False) -> None:
        """Save all the fits in one file, as `RateFit.save` does. The file holds the group keys."""
        save_model(self._model.materialize_cache(), path, include_subjects=include_subjects)

    def coefficients(self, *, level: float = 0.95) -> pl.DataFrame:
        """Stack `coefficients` over the groups."""
        models = self._model.models
        table = build_coefficient_table(models, level).select(
            models[0].tabulate_coefficients().columns
        )
        row_counts = [len(model.estimates.names) for model in models]
        return self._dispatcher.prepend_keys(self._model.keys, row_counts, table)

    def residuals(self, kind: str | None = None, frame: FrameLike = None) -> Any:
        """Stack `residuals` over the groups. The rows of a GLM's `frame` keep their order."""
        dispatcher = self._dispatcher
        compute = dispatcher.bind_method("residuals", kind=kind, frame=frame)
        if frame is not None:
            return dispatcher.map_rows(lambda key, rows: compute(key, frame=rows), frame)
        if self._fit_class is GLMFit:  # the fitted rows contain the key columns
            return pl.concat(map(compute, self._model.keys))
        return dispatcher.stack_results("residuals", kind=kind)

    def scan_residuals(self, kind: str | None = None) -> pl.LazyFrame:
        """Stream `scan_residuals` of one group after another."""
        has_keys = self._fit_class is GLMFit
        return self._dispatcher.chain_scans("scan_residuals", has_keys=has_keys, kind=kind)

    def rate(
        self,
        frame: FrameLike = None,
        at: RateTimes | None = None,
        *,
        time_covariates: FrameLike = None,
        level: float = 0.95,
    ) -> Any:
        """Stack `IntensityFit.rate` over the groups. The rows of `frame` keep their order."""
        if frame is None:
            return self._dispatcher.stack_results(
                "rate", at=at, time_covariates=time_covariates, level=level
            )
        compute = self._dispatcher.bind_method(
            "rate", at=at, time_covariates=time_covariates, level=level
        )
        return self._dispatcher.map_rows(lambda key, rows: compute(key, frame=rows), frame)

    def score(self, frame: FrameLike) -> pl.DataFrame:
        """Stack `GLMFit.score` over the groups, each on its own rows of `frame`."""
        compute = self._dispatcher.bind_method("score")
        return self._dispatcher.stack_row_results(lambda key, rows: compute(key, frame=rows), frame)

    def simulate(
        self,
        exposure: FrameLike = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        time_covariates: FrameLike = None,
        seed: int | None = 0,
    ) -> pl.DataFrame:
        """Stack `IntensityFit.simulate` over the groups, each with its own rows and seed."""
        dispatcher = self._dispatcher
        simulate = dispatcher.bind_method(
            "simulate", start=start, stop=stop, closed=closed, time_covariates=time_covariates
        )
        group_indices = {key: index for index, key in enumerate(self._model.keys)}

        def simulate_group(key: GroupKey, rows: AnyFrame | None = None) -> pl.DataFrame:
            group_seed = (
                int(seed) * len(self) + group_indices[key] if isinstance(seed, Integral) else seed
            )
            events: pl.DataFrame = simulate(key, exposure=rows, seed=group_seed)
            return events

        if exposure is None:
            return dispatcher.concat_tables({key: simulate_group(key) for key in group_indices})
        return dispatcher.stack_row_results(simulate_group, exposure)

    def covariance(
        self, *, joint: bool | None = None, form: BaselineForm | None = None
    ) -> pl.DataFrame:
        """Stack `covariance` over the groups."""
        return self._dispatcher.stack_results("covariance", joint=joint, form=form)

    def statistics(self) -> pl.DataFrame:
        """Stack `statistics` over the groups."""
        return self._dispatcher.stack_results("statistics")

    def test(self, *terms: Covariate, method: str | None = None) -> pl.DataFrame:
        """Stack `test` over the groups."""
        return self._dispatcher.stack_results("test", *terms, method=method)

    def test_seasonality(
        self, *terms: SeasonTerm, method: str | None = None, seed: int | None = None
    ) -> pl.DataFrame:
        """Stack `test_seasonality` over the groups."""
        return self._dispatcher.stack_results("test_seasonality", *terms, method=method, seed=seed)

    def curve(
        self,
        term: SeasonTerm = None,
        *,
        points: int = 101,
        at: Iterable[Any] | None = None,
        reference: Any = None,
        bandwidth: float | None = None,
        scale: Literal["response", "link"] | None = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Stack `curve` over the groups."""
        return self._dispatcher.stack_results(
            "curve",
            term=term,
            points=points,
            at=at,
            reference=reference,
            bandwidth=bandwidth,
            scale=scale,
            level=level,
        )

    def contrast(self, weights: Mapping[str, float], *, level: float = 0.95) -> pl.DataFrame:
        """Stack `contrast` over the groups."""
        return self._dispatcher.stack_results("contrast", weights, level=level)

    def peak_differences(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        """Stack `peak_differences` over the groups."""
        return self._dispatcher.stack_results("peak_differences", term, level=level)

    def peaks(
        self, term: SeasonTerm = None, *, bandwidth: float | None = None, level: float = 0.95
    ) -> pl.DataFrame:
        """Stack `peaks` over the groups."""
        return self._dispatcher.stack_results("peaks", term=term, bandwidth=bandwidth, level=level)

    def cycles(self) -> pl.DataFrame:
        """Stack `cycles` over the groups."""
        return self._dispatcher.stack_results("cycles")

    def observed(self, bins: int = 24) -> pl.DataFrame:
        """Stack `observed` over the groups."""
        return self._dispatcher.stack_results("observed", bins)

    def candidates(self) -> pl.DataFrame:
        """Stack `candidates` over the groups."""
        return self._dispatcher.stack_results("candidates")

    def test_groups(self, term: SeasonTerm = None, *, method: str | None = None) -> pl.DataFrame:
        """Stack `test_groups` over the groups."""
        return self._dispatcher.stack_results("test_groups", term, method=method)

    def baseline(
        self,
        at: Iterable[Any] | Any = None,
        *,
        band: bool = False,
        level: float = 0.95,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Stack `RateFit.baseline` over the groups."""
        return self._dispatcher.stack_results("baseline", at=at, band=band, level=level, seed=seed)

    def baseline_covariance(self, at: Iterable[Any] | Any) -> pl.DataFrame:
        """Stack `RateFit.baseline_covariance` over the groups."""
        return self._dispatcher.stack_results("baseline_covariance", at=at)

    def test_periodicity(self, *, seed: int = 0) -> pl.DataFrame:
        """Stack `RateFit.test_periodicity` over the groups."""
        return self._dispatcher.stack_results("test_periodicity", seed=seed)

    def test_proportionality(self, *terms: Covariate, transform: Transform = "km") -> pl.DataFrame:
        """Stack `RateFit.test_proportionality` over the groups."""
        return self._dispatcher.stack_results("test_proportionality", *terms, transform=transform)

    def test_constant(self, *terms: Covariate, seed: int = 0) -> pl.DataFrame:
        """Stack `RateFit.test_constant` over the groups."""
        return self._dispatcher.stack_results("test_constant", *terms, seed=seed)

    def parameters(self, form: BaselineForm | None = None, *, level: float = 0.95) -> pl.DataFrame:
        """Stack `IntensityFit.parameters` over the groups."""
        return self._dispatcher.stack_results("parameters", form, level=level)

    def test_ageing(self) -> pl.DataFrame:
        """Stack `IntensityFit.test_ageing` over the groups."""
        return self._dispatcher.stack_results("test_ageing")

    def test_repair(self) -> pl.DataFrame:
        """Stack `IntensityFit.test_repair` over the groups."""
        return self._dispatcher.stack_results("test_repair")

    def mtbf(self, *, level: float = 0.95) -> pl.DataFrame:
        """Stack `IntensityFit.mtbf` over the groups."""
        return self._dispatcher.stack_results("mtbf", level=level)

    def goodness_of_fit(
        self, replicates: int = 199, *, seed: int | None = 0, failure_truncated: bool | None = None
    ) -> pl.DataFrame:
        """Stack `IntensityFit.goodness_of_fit` over the groups."""
        test = self._dispatcher.bind_method(
            "goodness_of_fit", replicates, failure_truncated=failure_truncated
        )
        return self._dispatcher.concat_tables(
            {key: test(key, seed=seed) for key in self._model.keys}
        )

    def mean_cumulative(self, points: int = 200) -> pl.DataFrame:
        """Stack `IntensityFit.mean_cumulative` over the groups."""
        return self._dispatcher.stack_results("mean_cumulative", points)

    def cross_validate(
        self, folds: int = 10, repeats: int = 10, *, seed: int = 0, by_fold: bool = False
    ) -> pl.DataFrame:
        """Stack `GLMFit.cross_validate` over the groups."""
        return self._dispatcher.stack_results(
            "cross_validate", folds, repeats, seed=seed, by_fold=by_fold
        )

    def origin_sensitivity(
        self, term: SeasonTerm = None, *, origins: int = 12, points: int = 101, level: float = 0.95
    ) -> pl.DataFrame:
        """Stack `GLMFit.origin_sensitivity` over the groups."""
        return self._dispatcher.stack_results(
            "origin_sensitivity", term, origins=origins, points=points, level=level
        )
