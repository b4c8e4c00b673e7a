"""The public fit class of each state record."""

from typing import Any

from polars_cyclic._api.fit import Fit
from polars_cyclic._api.glm_fit import GLMFit
from polars_cyclic._api.grouped import GroupedFit
from polars_cyclic._api.intensity_fit import IntensityFit
from polars_cyclic._api.rate_fit import RateFit
from polars_cyclic._api.stratified_rate_fit import StratifiedRateFit
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.intensity.repair.fitted_model import FittedRepairModel
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.stratified_model import FittedStratifiedModel

_FIT_CLASSES: dict[type[FittedModel], type[Fit]] = {
    FittedRateModel: RateFit,
    FittedStratifiedModel: StratifiedRateFit,
    FittedIntensityModel: IntensityFit,
    FittedRepairModel: IntensityFit,
    FittedGLM: GLMFit,
}


def wrap_model(model: FittedModel | FittedGroups[Any]) -> Fit | GroupedFit[Any]:
    """Return the public fit that holds `model`."""
    if isinstance(model, FittedGroups):
        return GroupedFit(model, _FIT_CLASSES[type(model.models[0])])
    return _FIT_CLASSES[type(model)](model)
