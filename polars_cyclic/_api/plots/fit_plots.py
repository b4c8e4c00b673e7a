"""`fit.plot`."""

from collections.abc import Sequence
from typing import Any, Literal

import polars as pl

from polars_cyclic._api.history_argument import HistoryLike
from polars_cyclic._api.plots.anomaly_chart import draw_anomalies
from polars_cyclic._api.plots.curve_data import build_curve_panels, get_phase_axis
from polars_cyclic._api.plots.forecast_chart import ForecastChart
from polars_cyclic._api.plots.residual_data import build_event_residuals, build_row_residuals
from polars_cyclic._design.holidays import Holidays
from polars_cyclic._errors import ArgumentError, FitError
from polars_cyclic._frames import FrameLike, normalize_names
from polars_cyclic._inference.tables import validate_level
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.periodic_curves import SeasonTerm
from polars_cyclic._models.rate.effects import tabulate_effects
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.stratified_model import FittedStratifiedModel
from polars_cyclic._plot import baseline, curves, diagnostics
from polars_cyclic._plot.binning import compute_quantile_means, merge_grid_cells
from polars_cyclic._plot.canvas import (
    Chart,
    alt,
    arrange_panels,
    draw_panels,
    filter_event_types,
    filter_panel_type,
    format_percent,
)
from polars_cyclic._plot.phase_axis import PhaseAxis
from polars_cyclic._plot.time_axis import build_time_axis, build_time_fields, format_age_unit
from polars_cyclic._time.cycle import IntoCycle

_RATIO_TITLES = {"binomial": "odds ratio", "gaussian": "coefficient"}
_BASELINE_BINS, _RESIDUAL_GROUPS = 96, 12
_EVENT_MODELS = "fit_rate and fit_intensity"


class FitPlots:
    """Charts of a fitted model, from `fit.plot`."""

    def __init__(self, model: FittedModel, fit: Any) -> None:
        # `fit` is the public fit of `model`, whose class imports this one.
        self._model, self._fit = model, fit

    def rate(
        self,
        term: SeasonTerm = None,
        *,
        bins: int | None = None,
        bandwidth: float | None = None,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """Draw `fit.curve()` and its pointwise band, with observed points if the fit has data.

        Parameters
        ----------
        term : str or basis, optional
            The periodic term. Required if the fit has several.
        bins : int, optional
            The number of observed points, from 1 to 1,000. The default depends on the cycle.
        bandwidth : float, optional
            For a rate model, the kernel's width as a fraction of the cycle, as in `curve`.
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Confidence level of the band.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type and per level of the term's `by`.

        Raises
        ------
        ArgumentError
            If `term` or `types` is not in the fit.
        FitError
            If a rate model has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().fit_rate(cycle=1).plot.rate(bins=12).title.text
        'Seasonal curve'
        """
        panels, note = build_curve_panels(
            self._model, term, bins=bins, bandwidth=bandwidth, types=types, level=level
        )
        charts = [(panel.name, curves.draw_cartesian_curve(panel)) for panel in panels]
        return arrange_panels(charts, "Seasonal curve", _describe_curves(panels, level, note))

    def curve(
        self,
        term: SeasonTerm = None,
        *,
        bins: int | None = None,
        bandwidth: float | None = None,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """An alias of `rate`.

        See Also
        --------
        FitPlots.rate
        """
        return self.rate(term, bins=bins, bandwidth=bandwidth, types=types, level=level)

    def clock(
        self,
        term: SeasonTerm = None,
        *,
        bins: int | None = None,
        bandwidth: float | None = None,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """Draw `rate` in polar coordinates, with the cycle running clockwise from the top.

        See Also
        --------
        FitPlots.rate
        """
        panels, note = build_curve_panels(
            self._model, term, bins=bins, bandwidth=bandwidth, types=types, level=level
        )
        radii = " or ".join(dict.fromkeys(panel.y_title for panel in panels))
        subtitle = f"Radius: {radii}. {_describe_curves(panels, level, note)}"
        charts = [(panel.name, curves.draw_polar_curve(panel)) for panel in panels]
        return arrange_panels(charts, "Seasonal curve", subtitle, (curves.POLAR_SIZE,) * 2)

    def baseline(self, *, types: Any = None, level: float = 0.95) -> Chart:
        """Draw a rate model's cumulative baseline, over the baselines of up to ten single cycles.

        Parameters
        ----------
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Confidence level of the simultaneous band.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type.

        Raises
        ------
        ArgumentError
            If the fit is not from `fit_rate`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().fit_rate(cycle=1).plot.baseline().title.text
        'Baseline at covariates of 0'
        """
        model = self._model
        if not isinstance(model, FittedRateModel):
            raise _create_model_error("baseline", "fit_rate", "plot.rate() or plot.duane()")
        table = filter_event_types(model.estimate_baseline(band=True, level=level), types)
        has_cycles = "gap" in table and model.source is not None
        observed = model.tabulate_observed(_BASELINE_BINS) if has_cycles else None

        def draw_panel(rows: pl.DataFrame) -> alt.LayerChart:
            axis = get_phase_axis(model, rows)
            cycles = None if observed is None else filter_panel_type(observed, rows)
            return baseline.draw_baseline(rows, axis, cycles, model.event_schema.time)

        subtitle = f"Black: estimate, with simultaneous {format_percent(level)} band"
        subtitle += ". Colours: single cycles" if has_cycles else ""
        panels = draw_panels(table, ["type"], draw_panel)
        return arrange_panels(panels, "Baseline at covariates of 0", subtitle)

    def cycles(self, *, types: Any = None, level: float = 0.95) -> Chart:
        """Draw observed / expected events in each past cycle, with Poisson bounds.

        Parameters
        ----------
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Probability within the Poisson bounds.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type. More than 400 cycles are pooled into consecutive runs.

        Raises
        ------
        ArgumentError
            If the fit is from `fit_glm`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().fit_rate(cycle=1).plot.cycles().title.text
        'Level by cycle'
        """
        model = self._model
        if not isinstance(model, FittedEventModel):
            raise _create_model_error("cycles", _EVENT_MODELS, "plot.residuals()")
        validate_level(level)
        table = filter_event_types(model.tabulate_cycles(), types)
        panels = draw_panels(
            table,
            ["type"],
            lambda rows: baseline.draw_cycle_ratios(rows, model.event_schema.time, level),
        )
        subtitle = f"Shaded: {format_percent(level)} Poisson interval"
        if table.height > baseline.MAX_RATIO_POINTS * len(panels):
            subtitle += ". Each point pools consecutive cycles"
        return arrange_panels(panels, "Level by cycle", subtitle)

    def forecast(
        self,
        frame: FrameLike = None,
        by: str | Sequence[str] | None = None,
        *,
        every: IntoCycle | None = None,
        cumulative: bool = False,
        past: int | None = None,
        outcomes: HistoryLike | None = None,
        along: str | None = None,
        types: Any = None,
        level: float = 0.95,
        **options: Any,
    ) -> Chart:
        """Draw the totals of `predict` over time, after the history and beside any outcomes.

        Parameters
        ----------
        frame : DataFrame or LazyFrame, optional
            The rows to forecast, as in `predict`. An event model draws the observed counts of
            the ids in `frame`. A GLM draws the responses in `frame` as outcomes.
        by : str or list of str, optional
            Columns of `frame`. Each group has a panel.
        every : Cycle or period, optional
            The period of each total. By default, an event model has at most 48 periods, and a
            GLM has one total per value of `along`.
        cumulative : bool, default False
            Draw running totals, without the history.
        past : int, optional
            The number of past periods to draw. Defaults to twice the number of forecast periods,
            and at least 24.
        outcomes : EventHistory, optional
            For an event model, a later log. It is drawn, and does not change the forecast.
        along : str, optional
            For a GLM, the time column. Defaults to the column of its first basis.
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Probability of both intervals.
        **options
            Further arguments of `predict`, such as `start`, `stop`, `method` and `history`.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per group and event type.

        Raises
        ------
        ArgumentError
            If an argument does not apply to the model.
        LimitError
            If there are too many periods or panels.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(20)
        >>> fit = log.history().fit_rate(cycle=1)
        >>> fit.plot.forecast(log.exposure, start=4, stop=5, every=0.25).title.text
        'Forecast'
        """
        model = self._model
        chart = ForecastChart(
            predict=self._fit.predict,
            frame=frame,
            by=normalize_names(by),
            every=every,
            cumulative=cumulative,
            past=past,
            types=types,
            level=level,
            options=options,
        )
        if isinstance(model, FittedEventModel):
            _reject_arguments("fit_glm", along=along)
            return chart.draw_events(model, outcomes)
        assert isinstance(model, FittedGLM)
        event_options = {name: value for name, value in options.items() if name != "closed"}
        _reject_arguments(_EVENT_MODELS, outcomes=outcomes, **event_options)
        return chart.draw_glm(model, along)

    def anomalies(
        self,
        history: HistoryLike,
        every: IntoCycle | None = "1d",
        by: str | Sequence[str] | None = None,
        *,
        fdr: float = 0.05,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """Draw the counts of a new log over their forecast, with the anomalies in red.

        Parameters
        ----------
        history, every, by, fdr, level
            As in `detect_anomalies`.
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per group and event type, for the 12 with the smallest p-values. With
            `every=None`, one row per group, for the 30 with the smallest p-values.

        Raises
        ------
        ArgumentError
            If the fit is from `fit_glm`.
        DataError
            If `history` is invalid or does not match the fit.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(20).history().fit_rate(cycle=1)
        >>> new = cy.simulate(20, start=4, cycles=1).history()
        >>> fit.plot.anomalies(new, every=0.25).title.text
        'Anomalies'
        """
        model = self._model
        if not isinstance(model, FittedEventModel):
            raise _create_model_error("anomalies", _EVENT_MODELS, "plot.forecast()")
        table = self._fit.detect_anomalies(history, every, by, fdr=fdr, level=level)
        time_name = model.event_schema.time
        return draw_anomalies(table, every=every, time_name=time_name, types=types, level=level)

    def effects(
        self,
        over: Literal["time", "cycle"] = "time",
        *,
        bins: int = 8,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """Draw each coefficient of a rate model in bins of time, or of the cycle.

        The columns of splines and harmonics are omitted.

        Parameters
        ----------
        over : {"time", "cycle"}, default "time"
            Bins with equal numbers of events on the fit's time scale, or equal parts of the cycle.
        bins : int, default 8
            The number of bins.
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Confidence level of the intervals.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per coefficient.

        Raises
        ------
        ArgumentError
            If the fit is not a rate model, or `over="cycle"` and it has no cycle.
        FitError
            If the fit has no covariates.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.plot.effects("cycle").title.text
        'Effect over the cycle: x'
        """
        model = self._model
        if isinstance(model, FittedStratifiedModel):
            model = model.get_data_model("plot.effects")
        if not isinstance(model, FittedRateModel):
            raise _create_model_error("effects", "fit_rate", "an interaction with a term of time")
        table = tabulate_effects(self._model, model, over=over, bins=bins, level=level)
        if over == "cycle" and (cycle := model.get_cycle(0)):
            axis = PhaseAxis(cycle)
            x, fields = (
                axis.build_encoding(),
                {"when": axis.format_phases(table["phase"].to_numpy())},
            )
        else:
            x = build_time_axis(table["time"].dtype, "time", padding=16)
            fields = build_time_fields(table["time"])
        table = filter_event_types(table.with_columns(**fields), types)
        if "type" in table:
            table = table.with_columns(pl.col("type").cast(pl.String).fill_null("(shared)"))
        panels = draw_panels(
            table, ["type", "term"], lambda rows: diagnostics.draw_effects(rows, x)
        )
        subtitle = f"Bins, with {format_percent(level)} intervals. Dashed: the fitted coefficient"
        return arrange_panels(
            panels, f"Effect over {'the cycle' if over == 'cycle' else over}", subtitle
        )

    def ratios(self, *, types: Any = None, level: float = 0.95) -> Chart:
        """Draw a forest plot of rate ratios, odds ratios or Gaussian coefficients.

        The intercept and the columns of splines, harmonics and steps are omitted.

        Parameters
        ----------
        types : optional
            An event type or a list of types. Defaults to all.
        level : float, default 0.95
            Confidence level of the intervals.

        Returns
        -------
        altair.LayerChart
            One row per coefficient.

        Raises
        ------
        FitError
            If the fit has no covariates.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.plot.ratios().title.text
        'Rate ratios'
        """
        model = self._model
        terms = [
            term
            for term in model.design.terms
            if not term.basis or isinstance(term.basis, Holidays)
        ]
        if not (names := [name for term in terms for name in term.column_names]):
            raise FitError("the fit has no covariates to draw", "plot.rate() draws the season")
        table = (
            filter_event_types(model.tabulate_coefficients(level=level), types)
            .filter(pl.col("term").is_in(names))
            .sort(pl.col("term").cast(pl.Enum(names)), maintain_order=True)
        )
        family = model.columns.family if isinstance(model, FittedGLM) else ""
        title = _RATIO_TITLES.get(family, "rate ratio")
        return arrange_panels(
            [("", diagnostics.draw_forest(table, title))],
            f"{title.capitalize()}s",
            f"{format_percent(level)} confidence intervals",
            size=(420, max(22 * table.height, 50)),
        )

    def residuals(
        self, kind: Literal["deviance", "pearson", "response"] | None = None, *, types: Any = None
    ) -> Chart:
        """Draw residuals against expected values. Points in one cell of a grid are merged.

        Parameters
        ----------
        kind : {"deviance", "pearson", "response"}, optional
            For a GLM, the residual of each row; `"pearson"` by default. An event model has each
            subject's martingale residual or, for a single system, each cycle's.
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type.

        Raises
        ------
        CyclicError
            If the fit was loaded from a file, and so has no data.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().fit_rate(cycle=1).plot.residuals().title.text
        'Residuals'
        """
        model = self._model
        if isinstance(model, FittedGLM):
            kind = kind or "pearson"
            residuals, row_name = build_row_residuals(model, kind, None), "rows"
            x_title, y_title = "fitted value", f"{kind.capitalize()} residual"
        else:
            assert isinstance(model, FittedRateModel | FittedIntensityModel)
            _reject_arguments("fit_glm", kind=kind)
            residuals, row_name = build_event_residuals(model, types)
            x_title, y_title = "expected events", "observed − expected events"
        means = compute_quantile_means(residuals, _RESIDUAL_GROUPS)
        labels = {"x_title": x_title, "y_title": y_title, "row_name": row_name}
        panels = draw_panels(
            filter_event_types(merge_grid_cells(residuals), types),
            ["type"],
            lambda rows: diagnostics.draw_residuals(rows, filter_panel_type(means, rows), **labels),
        )
        return arrange_panels(panels, "Residuals", f"Line: means of quantile groups of {row_name}")

    def calibration(self, frame: FrameLike = None, *, bins: int = 10, types: Any = None) -> Chart:
        """Draw mean observed against mean expected values, in quantile groups of the latter.

        Parameters
        ----------
        frame : DataFrame or LazyFrame, optional
            For a GLM, held-out rows. Defaults to the fitted rows.
        bins : int, default 10
            The number of groups of subjects or rows, from 1 to 1,000.
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type.

        Raises
        ------
        CyclicError
            If the fit was loaded from a file and `frame` is None.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.plot.calibration(bins=2).title.text
        'Calibration'
        """
        model = self._model
        if isinstance(model, FittedGLM):
            residuals, row_name = build_row_residuals(model, "response", frame), "rows"
            quantity = model.columns.response.name
        else:
            assert isinstance(model, FittedRateModel | FittedIntensityModel)
            _reject_arguments("fit_glm", frame=frame)
            residuals, row_name = build_event_residuals(model, types)
            quantity = f"events per {row_name.removesuffix('s')}"
        panels = draw_panels(
            filter_event_types(compute_quantile_means(residuals, bins), types),
            ["type"],
            lambda rows: diagnostics.draw_calibration(rows, quantity),
        )
        subtitle = f"Means of quantile groups of {row_name}"
        return arrange_panels(panels, "Calibration", subtitle, size=(300, 300))

    def duane(self, *, types: Any = None) -> Chart:
        """Draw an intensity model's cumulative mean time between failures against age.

        Both scales are logarithmic. The fitted line averages over any season.

        Parameters
        ----------
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type.

        Raises
        ------
        ArgumentError
            If the fit is not from `fit_intensity`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20, shape=1.5).history().fit_intensity().plot.duane().title.text
        'Duane plot'
        """
        model = self._model
        if not isinstance(model, FittedIntensityModel):
            raise _create_model_error("duane", "fit_intensity", "plot.baseline() or plot.rate()")
        unit_suffix = format_age_unit(model.axis, model.model.unit)
        panels = draw_panels(
            filter_event_types(model.estimate_mean_cumulative(), types),
            ["type"],
            lambda rows: diagnostics.draw_duane(rows, unit_suffix),
        )
        subtitle = "Points: observed. Line: fitted. A falling line indicates wear-out"
        return arrange_panels(panels, "Duane plot", subtitle)


def _describe_curves(panels: Sequence[curves.CurvePanel], level: float, note: str) -> str:
    description = f"Line: fitted, with pointwise {format_percent(level)} band"
    if any(panel.points is not None for panel in panels):
        description += ". Points: observed"
    return f"{description}. {note[0].upper()}{note[1:]}" if note else description


def _create_model_error(chart: str, models: str, alternative: str) -> ArgumentError:
    return ArgumentError(f"plot.{chart}() applies to models from {models}", f"use {alternative}")


def _reject_arguments(models: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ArgumentError(f"`{name}` applies to charts of models from {models}", "omit it")
