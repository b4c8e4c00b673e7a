"""The row columns or the columns of time of a design, which are read and scaled separately."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._models.parameters import Level, ParameterLayout, mark_level_rows


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnSubset:
    """The columns of some whole terms. Methods take unscaled matrices of only these columns."""

    columns: Array
    """Their indices in the design."""
    scaling: ColumnScaling
    parameters: ParameterLayout

    def select_free_columns(self, event_type_index: int, z: Array) -> Array:
        is_free = self.parameters.free_mask[self.parameters.index[event_type_index, self.columns]]
        return z if is_free.all() else z[is_free]

    def scale_free_columns(self, event_type_index: int, z: Array) -> Array:
        return self.select_free_columns(event_type_index, self.scaling.scale_columns(z))

    def mark_zero_event_rows(self, event_type_index: int, z: Array) -> Array:
        return self.mark_level_rows(self.parameters.zero_event_levels[event_type_index], z)

    def mark_level_rows(self, levels: tuple[Level, ...], z: Array) -> Array:
        """Return which rows are in any of `levels`. Levels of other terms are ignored."""
        subset_levels = tuple(
            (start, start + end - first, total)
            for first, end, total in levels
            for start in np.flatnonzero(self.columns == first).tolist()
        )
        return mark_level_rows(subset_levels, z)
