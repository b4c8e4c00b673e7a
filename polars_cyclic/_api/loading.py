"""The public `load`."""

from collections.abc import Iterable
from typing import Any, overload

import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._api.glm_fit import GLMFit
from polars_cyclic._api.grouped import GroupedFit
from polars_cyclic._api.intensity_fit import IntensityFit
from polars_cyclic._api.rate_fit import RateFit
from polars_cyclic._api.wrapping import wrap_model
from polars_cyclic._errors import DataError, require_choice
from polars_cyclic._serialization.files import File
from polars_cyclic._serialization.models import load_model


@overload
def load(
    path: File, *, expressions: pl.Expr | Iterable[pl.Expr] = (), fit_class: None = None
) -> RateFit | IntensityFit | GLMFit | GroupedFit[Any]: ...


@overload
def load[F: Fit | GroupedFit[Any]](
    path: File, *, expressions: pl.Expr | Iterable[pl.Expr] = (), fit_class: type[F]
) -> F: ...


def load(
    path: File, *, expressions: pl.Expr | Iterable[pl.Expr] = (), fit_class: type | None = None
) -> Fit | GroupedFit[Any]:
    """Load a model that `fit.save` wrote, in any format version. No code in the file is run.

    Parameters
    ----------
    path : str, path-like or file object
        A file object may be binary or text. It is read from its position, and left open.
    expressions : pl.Expr or iterable of pl.Expr, optional
        The expressions that the fit used, of which a file holds only the name and text.
        Alternatively, give `predict` an aliased expression's values as a column of that name.
    fit_class : {RateFit, IntensityFit, GLMFit, GroupedFit}, optional
        The class that the model must have. It is also the result's static type.

    Returns
    -------
    RateFit, IntensityFit, GLMFit or GroupedFit

    Raises
    ------
    DataError
        The file is damaged, is not a model or not a `fit_class`, or is in a newer format.
    ArgumentError
        The model does not use one of `expressions`.
    CyclicError
        The file cannot be read.

    Examples
    --------
    >>> import io
    >>> import polars_cyclic as cy
    >>> file = io.BytesIO()
    >>> cy.simulate(50, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1.0).save(file)
    >>> loaded = cy.load(io.BytesIO(file.getvalue()), fit_class=cy.RateFit)
    >>> loaded.coefficients()["term"].to_list()
    ['x']
    """
    require_choice("fit_class", fit_class, (None, RateFit, IntensityFit, GLMFit, GroupedFit))
    expressions = [expressions] if isinstance(expressions, pl.Expr) else list(expressions)
    fit = wrap_model(load_model(path, expressions))
    if fit_class is not None and not isinstance(fit, fit_class):
        raise DataError(
            f"the file holds a {type(fit).__name__}, and `fit_class` is {fit_class.__name__}",
            code="invalid_file",
        )
    return fit
