"""The summary of a fit or of fits by group, as text and as HTML."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import polars as pl

from polars_cyclic._data.groups import GroupKey
from polars_cyclic._errors import DataError, FitError, format_count
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.stratified_model import FittedStratifiedModel

_MAX_ROWS, _MAX_GROUPS, _MAX_PEAKS = 60, 20, 12
_LIKELIHOOD_STATISTICS = ("log_likelihood", "aic", "bic")
_OMITTED_STATISTICS = ("iterations", "variance_df")
_TRIVIAL_STATISTICS = {"dispersion": 1, "dropped_events": 0}


@dataclass(frozen=True, kw_only=True)
class Summary:
    title: str
    statistics: Mapping[str, Any]
    table: pl.DataFrame
    notes: list[str]

    def format_text(self) -> str:
        columns = []
        for values, cells in zip(self.table, self._format_columns(), strict=False):
            justify = str.rjust if values.dtype.is_numeric() else str.ljust
            width = max(map(len, cells))
            columns.append([justify(cell, width) for cell in cells])
        lines = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
        heading = f"{self.title}\n{self._format_statistics()}"
        return "\n\n".join(filter(None, [heading, "\n".join(lines), "\n".join(self._list_notes())]))

    def format_html(self) -> str:
        rows = ""
        for index, row in enumerate(zip(*self._format_columns(), strict=True)):
            tag = "td" if index else "th"
            rows += "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        heading = f"<strong>{escape(self.title)}</strong><br>{escape(self._format_statistics())}"
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._list_notes())
        return f"<div><p>{heading}</p><table>{rows}</table>{notes}</div>"

    def _format_statistics(self) -> str:
        return ", ".join(
            name.replace("_", " ")
            + (f" {value:,}" if isinstance(value, int) else f" {_format_cell(value, 6)}")
            for name, value in self.statistics.items()
        )

    def _format_columns(self) -> list[list[str]]:
        if self.table.is_empty():
            return []
        return [
            [_format_cell(value, 4) for value in (values.name, *values)]
            for values in self.table.head(_MAX_ROWS)
        ]

    def _list_notes(self) -> list[str]:
        if (omitted_count := self.table.height - _MAX_ROWS) > 0:
            return [f"The table has {format_count(omitted_count, 'more row')}.", *self.notes]
        return self.notes


def summarize_model(model: FittedModel) -> Summary:
    statistics = {
        name: value
        for name, value in model.tabulate_statistics().row(0, named=True).items()
        if value is not None
        and value != _TRIVIAL_STATISTICS.get(name)
        and name not in _OMITTED_STATISTICS
    }
    table, notes = _tabulate_coefficients(model), []
    if isinstance(model, FittedRateModel | FittedStratifiedModel) and table.is_empty():
        # Without coefficients, the partial likelihood says nothing about the fit.
        statistics = {k: v for k, v in statistics.items() if k not in _LIKELIHOOD_STATISTICS}
        table, notes = _tabulate_baseline(model), _describe_baseline_table(model)
    elif isinstance(model, FittedIntensityModel | FittedGLM):
        notes = list(_describe_peaks(model))[:_MAX_PEAKS]
    notes += model.build_notes()
    for variable in (term.variable for term in model.design.terms):
        if variable.text is not None and variable.name in variable.input_columns:
            notes.append(f"The term {variable.name!r} is {variable.text}.")
    if not model.estimates.estimable.all():
        notes.append("A null coefficient cannot be estimated: its level or type has no events.")
    return Summary(title=model.title, statistics=statistics, table=table, notes=notes)


def summarize_groups(
    groups: FittedGroups[Any],
    concat_tables: Callable[[Mapping[GroupKey, pl.DataFrame]], pl.DataFrame],
) -> Summary:
    """Show each group's coefficients or, if there are none, its baseline."""
    models = dict(zip(groups.keys[:_MAX_GROUPS], groups.models, strict=False))
    first_model, notes = groups.models[0], []
    if any(model.estimates.names for model in models.values()):
        tables = {key: _tabulate_coefficients(model) for key, model in models.items()}
    elif isinstance(first_model, FittedRateModel | FittedStratifiedModel):
        tables = {key: _tabulate_baseline(model) for key, model in models.items()}
        notes = _describe_baseline_table(first_model)
    else:
        tables = {key: model.tabulate_parameters() for key, model in models.items()}
    if len(groups.keys) > _MAX_GROUPS:
        notes.append(f"The table has the first {_MAX_GROUPS} groups.")
    statistics = {"groups": len(groups.keys)}
    if groups.failures:
        statistics["failed_groups"] = len(groups.failures)
        notes.append("failures() lists the groups that could not be fitted.")
    title = f"{first_model.title} by {', '.join(groups.by)}"
    return Summary(title=title, statistics=statistics, table=concat_tables(tables), notes=notes)


def _tabulate_coefficients(model: FittedModel) -> pl.DataFrame:
    table = model.tabulate_coefficients()
    bounds = ["ratio", "ratio_low", "ratio_high"] if "ratio" in table else ["conf_low", "conf_high"]
    labels = [pl.col("type").cast(pl.String).fill_null("(shared)")] if "type" in table else []
    return table.select(*labels, "term", "estimate", "std_error", *bounds, "p_value")


def _tabulate_baseline(model: FittedRateModel | FittedStratifiedModel) -> pl.DataFrame:
    """Return each event type's last cumulative baseline and, with a cycle, its peak and trough."""
    if isinstance(model, FittedStratifiedModel):
        if model.labels is None or model.inner is None:  # there are no baselines
            return pl.DataFrame()
        return model.label_strata(_tabulate_baseline(model.inner))
    keys = ["type"] if model.event_types else []
    try:
        baseline = model.estimate_baseline()
        peaks = model.estimate_peaks() if any(model.model.spec.cycles) else None
    except DataError:  # the source has changed since the fit
        return pl.DataFrame()
    last_rows = baseline.filter(pl.col("type").is_last_distinct()) if keys else baseline.tail(1)
    if peaks is None:
        return last_rows.select(*keys, "time", "estimate", "conf_low", "conf_high")
    rates = last_rows.select(*keys, rate="estimate", rate_low="conf_low", rate_high="conf_high")
    times = peaks.filter(quantity="peak").select(
        *keys,
        peak="when",
        peak_low="when_low",
        peak_high="when_high",
        trough=peaks.filter(quantity="trough")["when"],
    )
    return rates.join(times, keys, "left", maintain_order="left") if keys else rates.hstack(times)


def _describe_baseline_table(model: FittedRateModel | FittedStratifiedModel) -> list[str]:
    if isinstance(model, FittedStratifiedModel):
        has_baselines = model.labels is not None and model.inner is not None
        return _describe_baseline_table(model.get_baseline_model("repr")) if has_baselines else []
    if not any(model.model.spec.cycles):
        return ["The estimate is the expected number of events per subject up to that time."]
    span = "one cycle" if all(model.model.spec.cycles) else "one cycle or, without one, the log"
    return [f"The rate is the expected number of events per subject in {span}."]


def _describe_peaks(model: FittedIntensityModel | FittedGLM) -> Iterator[str]:
    for term in model.design.terms:
        if term.basis is None or term.basis.cycle is None:
            continue
        try:
            peaks = model.estimate_peaks(term.name).filter(quantity="peak").drop_nulls("when")
        except DataError, FitError:
            continue
        keys = peaks.columns[: peaks.columns.index("quantity")]
        for row in peaks.iter_rows(named=True):
            labels = "".join(f", {row[key]!r}" for key in keys if row[key] is not None)
            low, high = row["when_low"], row["when_high"]
            interval = "" if low is None else f" ({low})" if low == high else f" ({low} to {high})"
            yield f"Peak of {term.name}{labels}: {row['when']}{interval}."


def _format_cell(value: object, digits: int) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    text = "null" if value is None else str(value)
    return text if text.isprintable() else repr(text)
