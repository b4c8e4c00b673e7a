"""Make a fit independent of its source by the time that it returns."""

from collections.abc import Callable
from contextlib import suppress

import polars as pl

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.retention import get_retention_limit, retain_reads
from polars_cyclic._errors import FitError, LimitError
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.fitted_model import FittedModel
lazy from polars_cyclic._prediction.methods import get_states

# The summaries of an event model are larger than this, so keeping its rows instead saves memory.
_MIN_RETAINED_BYTES = 1 << 19


class CompletingFitter[Data: EventHistorySpec | pl.DataFrame | pl.LazyFrame, Model: FittedModel]:
    """Wraps the fit function of one call, which may fit many groups.

    An in-memory frame cannot change, so its summaries are computed on first use. The same holds
    for a lazy source whose validated rows are small enough to keep. For any other source they are
    computed before the blocks are closed.
    """

    def __init__(self, fit: Callable[[Data], Model]) -> None:
        self._fit = fit
        self._free_bytes = get_retention_limit()

    def __call__(self, data: Data) -> Model:
        frames = (data.events, data.exposure) if isinstance(data, EventHistorySpec) else (data,)
        is_lazy = any(isinstance(frame, pl.LazyFrame) for frame in frames)
        if isinstance(data, pl.DataFrame):  # A GLM's summaries do not read the rows again.
            return self._fit(data)
        is_history = isinstance(data, EventHistorySpec)
        with retain_reads(
            max(self._free_bytes, is_history * _MIN_RETAINED_BYTES), is_lazy=is_lazy
        ) as scope:
            model = self._fit(data)
            if not is_lazy:
                return model
            # A fit that reads several times, to select knots, keeps only its last read.
            if scope.read.snapshot is not None and scope.read_count == 1:
                self._free_bytes -= scope.read.snapshot.byte_count
                return model
            scope.read.snapshot, scope.is_in_use = None, True
            # A summary that cannot be estimated raises its error when it is requested.
            with suppress(FitError, LimitError):
                model = model.complete_summaries()
                if (
                    isinstance(forecast_model := model.forecast_model, FittedEventModel)
                    and forecast_model.has_forecast_states
                ):
                    get_states(forecast_model)
        return model
