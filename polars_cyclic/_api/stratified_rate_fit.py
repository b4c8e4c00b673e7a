"""The `RateFit` of a model with strata or another time scale."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import polars as pl

from polars_cyclic._api.rate_fit import RateFit
from polars_cyclic._data.strata import encode_strata
from polars_cyclic._errors import ArgumentError, build_row_error
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import FrameLike, get_schema, normalize_names
from polars_cyclic._models.periodic_curves import SeasonTerm
from polars_cyclic._models.rate.stratified_model import STRATUM_COLUMN, FittedStratifiedModel
lazy from polars_cyclic._api.plots.stratified_plots import StratifiedPlots

_TYPE_COLUMN = "polars_cyclic type"


def _label_by_stratum(method: Callable[..., pl.DataFrame]) -> Callable[..., pl.DataFrame]:
    """Return a version of a `RateFit` method that reports each stratum's baseline."""

    @wraps(method)
    def call_method(self: StratifiedRateFit, *args: Any, **options: Any) -> pl.DataFrame:
        fit = RateFit(self._model.get_baseline_model(method.__name__))
        return self._model.label_strata(method(fit, *args, **options))

    return call_method


@dataclass(frozen=True, eq=False, repr=False)
class StratifiedRateFit(RateFit):
    """A `RateFit` whose tables of baselines also have the columns of the strata."""

    _model: FittedStratifiedModel  # type: ignore[assignment]

    baseline = _label_by_stratum(RateFit.baseline)
    baseline_covariance = _label_by_stratum(RateFit.baseline_covariance)
    _estimate_baseline_curve = _label_by_stratum(RateFit.curve)
    peaks = _label_by_stratum(RateFit.peaks)
    cycles = _label_by_stratum(RateFit.cycles)
    observed = _label_by_stratum(RateFit.observed)
    test_seasonality = _label_by_stratum(RateFit.test_seasonality)
    test_periodicity = _label_by_stratum(RateFit.test_periodicity)
    test_constant = _label_by_stratum(RateFit.test_constant)

    @property
    def plot(self) -> StratifiedPlots:
        """Charts of this fit, with a panel for each baseline."""
        return StratifiedPlots(self._model, self)

    def curve(self, term: SeasonTerm = None, **options: Any) -> pl.DataFrame:
        """Estimate each stratum's rate, or a term's curve, which all strata share.

        See `RateFit.curve`.
        """
        if term is None:
            return self._estimate_baseline_curve(**options)
        return RateFit.curve(self, term, **options)

    def predict(
        self, frame: FrameLike = None, by: str | Sequence[str] | None = None, **options: Any
    ) -> Any:
        """Predict each row from the baseline of its stratum. See `RateFit.predict`."""
        inspect.signature(RateFit.predict).bind(self, frame, by, **options)
        fit, has_types = self._get_forecast_fit("predict", options), self._model.event_types
        if frame is None:
            raise ArgumentError(
                f"`frame` must have the columns of the strata {self._model.stratification.names}"
            )
        rows, is_total = self._assign_baselines(frame), options.pop("total", False)
        if by is None:
            if is_total and has_types:
                raise ArgumentError("with `strata`, total=True needs `by`")
            table = fit.predict(rows, **options)
            return table.drop(STRATUM_COLUMN, "type").rename({_TYPE_COLUMN: "type"}, strict=False)
        keys = [name for name in normalize_names(by) if name != "type" or not has_types]
        keys += [_TYPE_COLUMN] * bool(has_types and not is_total)
        return fit.predict(rows, keys, total=True, **options).rename(
            {_TYPE_COLUMN: "type"}, strict=False
        )

    def subject_effects(self, **options: Any) -> pl.DataFrame:
        """Estimate each subject's effect in each stratum. See `RateFit.subject_effects`."""
        fit = self._get_forecast_fit("subject_effects", options)
        return self._model.label_strata(fit.subject_effects(**options))

    def detect_anomalies(self, *args: Any, **options: Any) -> pl.DataFrame:
        """Refuse: a fit with strata cannot read a new history. See `RateFit.detect_anomalies`."""
        raise _build_history_error("detect_anomalies")

    def _get_forecast_fit(self, call: str, options: dict[str, Any]) -> RateFit:
        if options.get("history") is not None:
            raise _build_history_error(f"{call}(history=)")
        self._model.get_baseline_model(call)
        if (model := self._model.forecast_model) is None:
            raise ArgumentError(
                f"{call} is not available with cy.EventNumber or a `time_scale` other than "
                '"calendar", because the rate then depends on events that have not happened',
                "use baseline(), or forecast with a fit that has neither",
            )
        return RateFit(model)

    def _assign_baselines(self, frame: FrameLike) -> pl.DataFrame | pl.LazyFrame:
        """Return the rows, once per event type, with the name of the baseline of each."""
        model, data = self._model, self._model.convert_prediction_rows(frame)
        assert model.labels is not None
        assert model.inner is not None
        schema, rows = get_schema(data), data.lazy()
        values = model.stratification.build_values(schema, "the frame", new=True)
        if model.event_types is not None:
            if (type_column := model.type_column) is not None and type_column in schema:
                rows = rows.rename({type_column: _TYPE_COLUMN})
            else:
                types = pl.LazyFrame({_TYPE_COLUMN: model.event_types})
                rows = rows.join(types, how="cross", maintain_order="left_right")
            values.insert(0, pl.col(_TYPE_COLUMN).alias("type"))
        index = encode_strata(values, model.labels)
        if isinstance(data, pl.DataFrame) and len(
            unknown := collect_query(rows.filter(index.is_null()).select(values), data)
        ):
            raise build_row_error(
                "the fit has no baseline for this stratum", unknown, "use the strata of baseline()"
            )
        # A lazy row of another stratum keeps its own values, which the prediction then refuses.
        baseline = index.replace_strict(
            dict(enumerate(model.inner.event_types or ())), default=None
        )
        baseline = baseline.fill_null(pl.concat_str(values, separator=", "))
        rows = rows.with_columns(baseline.alias(STRATUM_COLUMN))
        return rows if isinstance(data, pl.LazyFrame) else collect_query(rows, data)


def _build_history_error(call: str) -> ArgumentError:
    return ArgumentError(
        f"{call} is not available with `strata` or `time_scale`", "fit with by= in place of strata="
    )
