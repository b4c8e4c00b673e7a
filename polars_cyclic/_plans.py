"""Sending lazy plans to other processes: absolute paths, and one plan for each input partition.

Polars has no public call for either, so this module edits its serialised form: a header and a
MessagePack map of nodes. Tests pin that form, and the dependency bound limits its changes.
"""

import io
import os
import re
from collections.abc import Iterator
from typing import Any

import cloudpickle
import msgspec
import polars as pl

from polars_cyclic._errors import CyclicError

# "DSL_VERSION", two 16-bit numbers and a SHA-256 digest in hexadecimal.
_HEADER_LENGTH = 79
_EXPRESSION_FIELDS = {"Select": "expr", "HStack": "exprs", "Filter": "predicate"}


class SerializedPlan:
    """An editable copy of a LazyFrame's plan."""

    def __init__(self, frame: pl.LazyFrame) -> None:
        data = frame.serialize()
        self._header = data[:_HEADER_LENGTH]
        try:
            # In-memory frames stay undecoded.
            self._parts = msgspec.msgpack.decode(data[_HEADER_LENGTH:], type=dict[str, msgspec.Raw])
            self._root = msgspec.msgpack.decode(self._parts["root"])
            self._slots = msgspec.msgpack.decode(self._parts["dsl_plans"])
        except (msgspec.DecodeError, KeyError) as error:
            raise CyclicError(
                f"the plans of Polars {pl.__version__} cannot be sent to another process",
                "upgrade polars-cyclic, or fit without `client`",
            ) from error
        for path in _iter_paths(self._slots):
            if not re.match(r"\w+://", path["inner"]):
                path["inner"] = os.path.join(os.getcwd(), path["inner"])

    def serialize(self) -> bytes:
        """Return the plan, with relative paths resolved in this process's directory."""
        return self._encode_plan(self._root, self._slots)

    def split_union(self) -> list[pl.LazyFrame]:
        """Return a plan for each input of a row-wise plan over `pl.concat`; else none."""
        leaf = self._find_leaf()
        node = self._slots[leaf["idx"]]["value"]
        if "Union" not in node:
            return []
        arguments = node["Union"]["args"]
        if arguments["to_supertypes"] or arguments["diagonal"]:
            return []
        return [self._replace_leaf(leaf, source) for source in node["Union"]["inputs"]]

    def find_sliceable_scan(self) -> pl.LazyFrame | None:
        """Return the Parquet or IPC scan under a row-wise plan. Its slices read disjoint rows."""
        leaf = self._find_leaf()
        scan = self._slots[leaf["idx"]]["value"].get("Scan")
        if scan is None or not {"Parquet", "Ipc"} & set(scan["scan_type"]):
            return None
        return _deserialize_plan(self._encode_plan(leaf, self._slots))

    def slice_scan(self, offset: int, length: int) -> pl.LazyFrame:
        """Return the plan over a slice of the rows of `find_sliceable_scan()`."""
        leaf = self._find_leaf()
        moved_leaf = {"idx": len(self._slots), "version": 1}
        bounds = {"Positive": {"offset": offset, "len": length}}
        return self._replace_leaf(leaf, {"Slice": {"input": moved_leaf, "slice": bounds}})

    def _find_leaf(self) -> dict[str, int]:
        """Return the key of the first node below the root that is not row-wise."""
        key: dict[str, int] = self._root
        while True:
            ((name, node),) = self._slots[key["idx"]]["value"].items()
            if name not in _EXPRESSION_FIELDS or not _is_row_wise(name, node):
                return key
            key = node["input"]

    def _replace_leaf(self, leaf: dict[str, int], node: Any) -> pl.LazyFrame:
        slots = [*self._slots, self._slots[leaf["idx"]] | {"version": 1}]
        slots[leaf["idx"]] = slots[leaf["idx"]] | {"value": node}
        return _deserialize_plan(self._encode_plan(self._root, slots))

    def _encode_plan(self, root: Any, slots: list[Any]) -> bytes:
        parts = self._parts | {"root": root, "dsl_plans": slots}
        return self._header + msgspec.msgpack.encode(parts)


def pickle_portably(value: Any) -> bytes:
    """Pickle `value`, so that its scans read the same files from any working directory."""
    buffer = io.BytesIO()
    _PortablePickler(buffer).dump(value)
    return buffer.getvalue()


class _PortablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pl.LazyFrame):
            return _deserialize_plan, (SerializedPlan(value).serialize(),)
        return super().reducer_override(value)


def _deserialize_plan(data: bytes) -> pl.LazyFrame:
    return pl.LazyFrame.deserialize(io.BytesIO(data))


def _iter_paths(node: Any) -> Iterator[dict[str, str]]:
    match node:
        case {"sources": {"Paths": paths}}:
            yield from paths
        case dict():
            for child in node.values():
                yield from _iter_paths(child)
        case [dict(), *_]:
            for child in node:
                yield from _iter_paths(child)


def _is_row_wise(name: str, node: dict[str, Any]) -> bool:
    serialized = node[_EXPRESSION_FIELDS[name]]
    try:
        expressions = [
            pl.Expr.deserialize(io.BytesIO(msgspec.msgpack.encode(expression)))
            for expression in ([serialized] if name == "Filter" else serialized)
        ]
        # A selection of literals alone has one row, whatever its input.
        has_input_height = name != "Select" or any(e.meta.root_names() for e in expressions)
        return has_input_height and all(e.meta.is_row_separable() for e in expressions)
    except pl.exceptions.PolarsError:  # A selector or a Python function needs the schema.
        return False
