"""The public simulator of event logs with known parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._api.event_history import EventHistory
from polars_cyclic._api.frame_namespace import Cyclic
from polars_cyclic._arrays import Array
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import FrameLike
from polars_cyclic._models.simulation import (
    EventProcess,
    SeasonFunction,
    compute_time_range,
    draw_covariates,
    draw_gamma_multipliers,
    draw_windows,
)
from polars_cyclic._random import create_generator
from polars_cyclic._time.cycle import Cycle, IntoCycle, to_cycle
from polars_cyclic._time.folding import build_fold_table
from polars_cyclic._time.resolved_cycle import resolve_cycle


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulation:
    """A simulated log and its true parameters, as returned by `simulate`.

    Attributes
    ----------
    events : DataFrame
        `id`, `time` and, with several types, `type`; sorted by id and time.
    exposure : DataFrame
        `id`, `start`, `stop` and the covariates.
    truth : DataFrame
        `term` (String) and its true log rate ratio `value` (Float64), in the order of
        `coefficients()`. With several types, `type` comes first.
    frailties, shocks : ndarray
        The rate multiplier drawn for each subject, and for each cycle.
    cycle, rate, season, shape
        The arguments of `simulate`.
    """

    events: pl.DataFrame
    exposure: pl.DataFrame
    truth: pl.DataFrame
    frailties: Array
    shocks: Array
    cycle: Cycle
    rate: float | Mapping[Any, float]
    season: SeasonFunction | Mapping[Any, SeasonFunction] | None
    shape: float | Mapping[Any, float]

    def history(self) -> EventHistory:
        """Return the log as an event history.

        Returns
        -------
        EventHistory
            The history of `events` and `exposure`.

        Examples
        --------
        >>> simulate(50).history().fit_rate(cycle=1.0).statistics()["subjects"].item()
        50
        """
        type_column = "type" if "type" in self.events.columns else None
        return Cyclic(self.events).events(
            id="id", time="time", type=type_column, exposure=self.exposure
        )


def simulate(
    subjects: int | FrameLike,
    *,
    cycle: IntoCycle = 1.0,
    cycles: float = 4,
    rate: float | Mapping[Any, float] = 1.0,
    effects: Mapping[str, float | Mapping[Any, float]] | None = None,
    season: SeasonFunction | Mapping[Any, SeasonFunction] | None = None,
    shape: float | Mapping[Any, float] = 1.0,
    frailty: float = 0.0,
    shock: float = 0.0,
    censoring: float = 0.0,
    entry: float = 0.0,
    new_at_entry: bool = False,
    start: date | float | None = None,
    seed: int | None = 0,
) -> Simulation:
    """Draw an event log from a Poisson process with known parameters.

    Parameters
    ----------
    subjects : int or DataFrame
        A frame of covariates, or the number of subjects. With a number, the covariates named in
        `effects` are alternately Bernoulli(0.5) and standard normal.
    cycle : Cycle, str, float or timedelta, default 1.0
        The cycle, or its period.
    cycles : float, default 4
        The length of the log in cycles.
    rate : float or dict, default 1.0
        Events per subject per cycle, averaged over the log, at covariates of 0. The keys of a
        dict are the event types.
    effects : dict, optional
        The log rate ratio of each covariate: a number, or a dict by type.
    season : callable or dict, optional
        A function from an array of phases to rate multipliers, or a dict of them by type. It is
        scaled to a mean of 1. On dates, a whole day has the phase that `fold` gives it.
    shape : float or dict, default 1.0
        The expected count is proportional to age to this power; above 1 is wear-out.
    frailty : float, default 0
        The variance of each subject's gamma multiplier, whose mean is 1.
    shock : float, default 0
        The coefficient of variation of each cycle's gamma multiplier, common to all subjects.
    censoring, entry : float, default 0
        The fractions of subjects that stop early, and that start late, at a uniform time.
    new_at_entry : bool, default False
        Whether age is measured from each subject's `start`, and not from the start of the log.
    start : float, date or datetime, optional
        The start of the log. A date or a datetime needs a calendar cycle such as `"1y"`.
    seed : int or None, default 0
        The random seed. Equal seeds give equal logs.

    Returns
    -------
    Simulation
        The events, the exposure and the true parameters.

    Raises
    ------
    ArgumentError
        If an argument is out of range, or `season` returns a negative or non-finite value.
    DataError
        If `subjects` has null or repeated ids, or a covariate in `effects` is not finite.
    LimitError
        If more than 200 million events are expected.

    Examples
    --------
    >>> log = simulate(200, rate=2.0, effects={"coastal": 0.5}, shape=1.5)
    >>> log.exposure.columns
    ['id', 'start', 'stop', 'coastal']
    """
    _require_number("cycles", cycles, minimum=1e-9, maximum=_limits.CYCLES.maximum)
    for name, value, maximum in (
        ("frailty", frailty, 1e6),
        ("shock", shock, 1e3),
        ("censoring", censoring, 1),
        ("entry", entry, 1),
    ):
        _require_number(name, value, maximum=maximum)
    types = list(rate) if isinstance(rate, Mapping) else [None]
    if not types or not isinstance(effects, Mapping | None):
        raise ArgumentError("`rate` needs at least one type, and `effects` must be a dict")
    effects, cycle, rng = effects or {}, to_cycle(cycle), create_generator(seed)
    rates, shapes = (
        _expand_by_type("rate", rate, types, 0.0),
        _expand_by_type("shape", shape, types, 1.0),
    )
    slopes = [_expand_by_type(f"effects[{name!r}]", v, types, 0.0) for name, v in effects.items()]
    for name, values, minimum in (
        ("rate", rates, 0),
        ("shape", shapes, 0.05),
        *(("effects", row, -1e300) for row in slopes),
    ):
        for value in values:
            _require_number(name, value, minimum=minimum)

    covariates, z = draw_covariates(subjects, list(effects), rng)
    axis, first, last = compute_time_range(cycle, cycles, start)
    fold_table, subject_count = (
        build_fold_table(resolve_cycle(cycle, axis), first, last),
        z.shape[1],
    )
    entry_time, exit_time = draw_windows(axis, last - first, subject_count, entry, censoring, rng)
    age_origin = entry_time if new_at_entry else np.zeros_like(entry_time)
    frailties = draw_gamma_multipliers(frailty, subject_count, rng)
    low, high = fold_table.to_positions(np.array([first, last]))
    is_simulated = (fold_table.cycle_edges[1:] > low) & (fold_table.cycle_edges[:-1] < high)
    shocks = np.ones(len(is_simulated))
    shocks[is_simulated] = draw_gamma_multipliers(shock**2, int(is_simulated.sum()), rng)

    beta, samples = np.array(slopes, float).reshape(len(effects), len(types)), []
    for event_type_index, curve in enumerate(_expand_by_type("season", season, types, None)):
        with np.errstate(over="ignore", invalid="ignore"):
            level = (
                rates[event_type_index] * cycles * frailties * np.exp(beta[:, event_type_index] @ z)
            )
        process = EventProcess(
            fold_table=fold_table,
            first=first,
            last=last,
            shape=shapes[event_type_index],
            season=curve,
            shocks=shocks if shock else None,
        )
        samples.append(process.draw_events(level, age_origin, entry_time, exit_time, rng))

    ids = covariates["id"] if "id" in covariates.columns else pl.Series(np.arange(subject_count))
    subject, tick = (np.concatenate(arrays) for arrays in zip(*samples, strict=True))
    events = {"id": ids.gather(subject), "time": axis.to_times(tick - int(axis.is_calendar))}
    truth = {"term": pl.Series([*effects] * len(types), dtype=pl.String), "value": beta.T.ravel()}
    if isinstance(rate, Mapping):
        numbers = np.arange(len(types))
        events["type"] = build_type_series(
            types, np.repeat(numbers, [len(part[0]) for part in samples])
        )
        truth = {"type": build_type_series(types, np.repeat(numbers, len(effects))), **truth}
    window = {"id": ids, "start": axis.to_times(first + entry_time)}
    window["stop"] = axis.to_times(first + exit_time - int(axis.time_kind == "date"))
    return Simulation(
        events=pl.DataFrame(events).sort("id", "time", maintain_order=len(types) > 1),
        exposure=pl.DataFrame(window).hstack(covariates.drop("id", strict=False).get_columns()),
        truth=pl.DataFrame(truth),
        frailties=frailties,
        shocks=shocks[is_simulated],
        cycle=cycle,
        rate=rate,
        season=season,
        shape=shape,
    )


def _require_number(name: str, value: Any, minimum: float = 0, maximum: float = 1e300) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not minimum <= float(value) <= maximum
    ):
        bounds = f" from {minimum:g}" * (minimum > -1e300) + f" to {maximum:g}" * (maximum < 1e300)
        raise ArgumentError(f"`{name}` must be a finite number{bounds}, not {value!r}")


def _expand_by_type[T](
    name: str, value: T | Mapping[Any, T], types: list[Any], default: T
) -> list[T]:
    if not isinstance(value, Mapping):
        return [value] * len(types)
    if unknown := [event_type for event_type in value if event_type not in types]:
        raise ArgumentError(
            f"`{name}` names the type {unknown[0]!r}, which `rate` does not",
            "give `rate` as a dict with an entry for every type",
        )
    return [value.get(event_type, default) for event_type in types]
