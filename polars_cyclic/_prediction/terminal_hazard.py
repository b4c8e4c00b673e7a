"""The hazard of terminal events, which is constant in time and log-linear in the covariates."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.subject_ids import align_ids
from polars_cyclic._inference.solver import Evaluation, maximise_likelihood

# Of each standardised coefficient, so that a few terminal events cannot give an infinite one.
_PRIOR_VARIANCE = 0.25


@dataclass(frozen=True, kw_only=True, eq=False)
class TerminalHazard:
    centre: Array
    inverse_scale: Array
    coefficients: Array
    """The log hazard per tick at `centre`, and then the effects of the standardised columns."""
    error_factor: Array
    """F such that F'F is the covariance of `coefficients`."""

    @staticmethod
    def from_dataset(dataset: Dataset, event_type_index: int) -> TerminalHazard | None:
        """Return None for a history without terminal events."""
        count, exposure, sums, squares = dataset.blocks.sum(_sum_moments, event_type_index)
        if not count:
            return None
        centre = sums / exposure
        variance = squares / exposure - centre**2
        inverse_scale = divide_or_zero(1.0, np.sqrt(variance * (variance > 1e-12 * centre**2)))
        precision = np.append(0, np.full(len(centre), 1 / _PRIOR_VARIANCE))

        def evaluate_likelihood(estimate: Array) -> Evaluation:
            arguments = event_type_index, centre, inverse_scale, estimate[0]
            value, score, information = dataset.blocks.sum(_sum_likelihood_terms, *arguments)
            return Evaluation(
                value=value - estimate**2 @ precision / 2,
                score=score - estimate * precision,
                information=(information + np.diag(precision))[None],
            )

        start = np.append(np.log(count / exposure), np.zeros(len(centre)))
        solution = maximise_likelihood(
            evaluate_likelihood, start, ["the terminal hazard"] * len(start)
        )
        return TerminalHazard(
            centre=centre,
            inverse_scale=inverse_scale,
            coefficients=solution.estimate[0],
            error_factor=np.linalg.inv(np.linalg.cholesky(solution.evaluation.information[0])),
        )

    def build_columns(self, z: Array) -> Array:
        """`z` begins with the rows of the design columns."""
        return _standardise_columns(z[: len(self.centre)], self.centre, self.inverse_scale)


def tabulate_exits(
    dataset: Dataset, event_type_index: int, previous: pl.DataFrame | None
) -> pl.DataFrame:
    """Return each subject's `id`, its last `stop`, and whether that `is_terminal`."""
    exits = pl.concat(dataset.blocks.map(_list_exits, event_type_index))
    if previous is not None:
        ids, previous_ids = align_ids(exits["id"], previous["id"])
        exits = pl.concat(
            [exits.with_columns(ids), previous.with_columns(previous_ids)], how="vertical_relaxed"
        )
    return exits.sort("id", "stop", "is_terminal").unique("id", keep="last", maintain_order=True)


def _standardise_columns(z: Array, centre: Array, inverse_scale: Array) -> Array:
    return np.vstack([np.ones(z.shape[1]), (z - centre[:, None]) * inverse_scale[:, None]])


def _sum_moments(block: EventBlock, event_type_index: int) -> tuple[float, float, Array, Array]:
    data = block.event_types[event_type_index]
    exposure = data.weight * (data.stop - data.start)
    count = 0.0 if data.is_terminal is None else data.weight @ data.is_terminal
    return count, exposure.sum(), data.z @ exposure, data.z**2 @ exposure


def _sum_likelihood_terms(
    block: EventBlock, event_type_index: int, centre: Array, inverse_scale: Array, estimate: Array
) -> tuple[float, Array, Array]:
    data = block.event_types[event_type_index]
    columns, observed = (
        _standardise_columns(data.z, centre, inverse_scale),
        data.weight * data.is_terminal,
    )
    linear = estimate @ columns
    expected = data.weight * (data.stop - data.start) * np.exp(linear)
    return (
        observed @ linear - expected.sum(),
        columns @ (observed - expected),
        (columns * expected) @ columns.T,
    )


def _list_exits(block: EventBlock, event_type_index: int) -> pl.DataFrame:
    data = block.event_types[event_type_index]
    last = np.flatnonzero(np.roll(mark_run_starts(data.subject), -1))
    is_terminal = np.zeros(len(last), bool) if data.is_terminal is None else data.is_terminal[last]
    return pl.DataFrame(
        {
            "id": block.ids.gather(data.subject[last]),
            "stop": data.stop[last],
            "is_terminal": is_terminal,
        }
    )
