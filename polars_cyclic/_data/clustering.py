"""The `cluster` argument: one variable, two variables, or locations in space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import IntoColumn

KEY_ROLES = ("first_key", "second_key")
"""The roles of two-way clusters' variables, or of spatial clusters' coordinates."""


@dataclass(frozen=True, eq=False)
class Spatial:
    """Spatial correlation between locations, for `cluster=`.

    Rows with the same coordinates are one cluster. The scores of two clusters at distance d have
    the weight max(0, 1 - d / `radius`) in the sandwich (Conley's estimator).

    Parameters
    ----------
    x, y : str or Expr
        Numeric coordinates in a plane, in one unit. Project longitude and latitude first.
    radius : float
        The distance from which locations are uncorrelated, in the unit of the coordinates.

    Raises
    ------
    ArgumentError
        If `radius` is not a positive finite number.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> cy.Spatial("east", "north", radius=25.0)
    Spatial(x='east', y='north', radius=25.0)
    """

    x: IntoColumn
    y: IntoColumn
    radius: float

    def __post_init__(self) -> None:
        radius: object = self.radius
        if (
            isinstance(radius, bool)
            or not isinstance(radius, Real)
            or not 0 < self.radius < math.inf
        ):
            raise ArgumentError(f"`radius` must be a positive finite number, not {radius!r}")


type IntoCluster = IntoColumn | Sequence[IntoColumn] | Spatial | None


def parse_cluster(cluster: IntoCluster) -> dict[str, Any]:
    """Return the fields of `ModelColumns` that `cluster` sets."""
    radius = None
    if isinstance(cluster, Spatial):
        radius = float(cluster.radius)
        cluster = cluster.x, cluster.y
    if not isinstance(cluster, list | tuple):
        return {"cluster": Variable.from_optional_source(cluster)}  # type: ignore[arg-type]
    if len(cluster) not in (1, 2):
        raise ArgumentError(
            f"`cluster` takes one or two columns, not {len(cluster)}",
            "for nested clusters give only the largest; for their combinations use pl.struct(...)",
        )
    variables = list(map(Variable.from_source, cluster))
    if len(variables) == 1:
        return {"cluster": variables[0]}
    return dict(zip(KEY_ROLES, variables, strict=True)) | {"radius": radius}


def read_cluster_keys(columns: Sequence[pl.Series], *, is_spatial: bool) -> Array:
    """Return (keys, rows): coordinates, or hashes that are equal in all blocks for equal values."""
    if is_spatial:
        return np.array([column.to_numpy() for column in columns]) + 0.0  # -0.0 becomes 0.0
    return np.array([column.hash().to_numpy() for column in columns])
