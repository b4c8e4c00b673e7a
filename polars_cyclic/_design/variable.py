"""A column or an expression that a model reads."""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import IntoColumn, get_schema, require_columns, select_column


@dataclass(frozen=True, eq=False, kw_only=True)
class Variable:
    name: str
    input_columns: tuple[str, ...]
    text: str | None = None
    """The printed expression; None for a plain column."""
    is_row_wise: bool = True
    digest: str | None = None
    """A hash that identifies the expression, whose `text` abbreviates lists and options."""
    expression: pl.Expr | None = None

    @staticmethod
    def from_source(source: IntoColumn) -> Variable:
        if not isinstance(source, str | pl.Expr):
            raise ArgumentError(f"expected a column name or a Polars expression, not {source!r}")
        if isinstance(source, str):
            return Variable(name=source, input_columns=(source,))
        meta = source.meta
        if meta.has_multiple_outputs():
            raise ArgumentError(f"{source} may select several columns", "list them one by one")
        if meta.is_column():
            return Variable.from_source(meta.output_name())
        names, text = tuple(meta.root_names()), str(source)
        if "python_udf" in text:
            digest = _fingerprint_function(source, names)
        else:
            digest = hashlib.sha256(meta.serialize()).hexdigest()
        return Variable(
            name=meta.output_name(),
            input_columns=names,
            text=text,
            is_row_wise=_is_row_wise(source, names),
            digest=digest,
            expression=source,
        )

    @staticmethod
    def from_optional_source(source: IntoColumn | None) -> Variable | None:
        return None if source is None else Variable.from_source(source)

    def build_expression(
        self, schema: pl.Schema, table: str = "the frame", *, new: bool = False
    ) -> pl.Expr:
        """Return the values in a frame of this schema, which is `new` unless it was fitted."""
        if self.text is None and not self.input_columns:  # an interaction reads nothing itself
            return pl.lit(0.0, pl.Float64)
        if self.text is None:
            require_columns(schema, [self.name], table)
            return select_column(self.name)
        if self.expression is not None and (self.is_row_wise or not new):
            require_columns(schema, self.input_columns, table)
            return self.expression
        # A column that is named like an input of the expression holds the input, not the result.
        if self.name in schema and self.name not in self.input_columns:
            return select_column(self.name)
        if self.expression is not None:
            raise DataError(
                f"{self.text} depends on other rows, so it cannot be evaluated on new data",
                "compute it with with_columns before fitting, and give the same column here",
            )
        other = (
            ""
            if self.name in self.input_columns
            else f", or add its values as the column {self.name!r}"
        )
        raise DataError(
            f"the saved model uses the expression {self.text}, which a file does not hold",
            f"give it again with cy.load(path, expressions=[...]){other}",
        )

    def get_dtype(self, schema: pl.Schema, values: pl.Expr) -> pl.DataType:
        if self.text is None and self.input_columns:
            return schema[self.name]
        return get_schema(pl.LazyFrame(schema=schema).select(values)).dtypes()[0]

    def build_numeric_expression(
        self, schema: pl.Schema, table: str = "the frame", *, new: bool = False
    ) -> pl.Expr:
        values = self.build_expression(schema, table, new=new)
        dtype = self.get_dtype(schema, values)
        if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
            hint = build_cast_hint(self.name) if dtype == pl.String else "convert it to numbers"
            if dtype.is_temporal():
                hint += f", or give it a curve with cy.RCS({self.name!r}) or a periodic term"
            raise DataError(f"{self.name!r} must be numeric, and is {dtype}", hint)
        return values.cast(pl.Float64)


def _is_row_wise(expression: pl.Expr, names: tuple[str, ...]) -> bool:
    """Return whether each row's value depends on no other row, nor on the row's index."""
    # For Python functions and binning, Polars needs input dtypes to answer.
    for schema in (None, dict.fromkeys(names, pl.Float64())):
        with suppress(pl.exceptions.PolarsError):
            if expression.meta.is_row_separable(schema=schema):
                return True
    return False


def _fingerprint_function(function: pl.Expr, names: tuple[str, ...]) -> str | None:
    """Identify a Python function, which has no stable serialisation, by sample results."""
    numbers = pl.DataFrame({name: [0.25, 0.75, 2.0 + i] for i, name in enumerate(names)})
    try:
        with warnings.catch_warnings(action="ignore"):
            results = numbers.select(function).to_series().cast(pl.Float32)
    except Exception:  # user code, which may not accept numbers
        return None
    return str(results.to_list())


def is_text_dtype(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def build_cast_hint(name: str, dtype: str = "Float64") -> str:
    return (
        'read it with pl.scan_csv(..., decimal_comma=True) or null_values="NA", '
        f"or use pl.col({name!r}).str.strip_chars().cast(pl.{dtype})"
    )
