"""JSON forms of the values that JSON lacks. Each is an object with a `"$"` key for its type."""

import base64
import io
import math
import zlib
from datetime import date, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array

# The dtype of a loaded array, for each dtype in a file.
_ARRAY_DTYPES = {"|b1": bool, "<f8": float} | dict.fromkeys(("|i1", "<i2", "<i4", "<i8"), np.int64)
_MAX_DECOMPRESSED_BYTES = 1 << 31


def encode_values(value: Any) -> Any:
    """Convert nested dictionaries and sequences to values that `json.dumps` accepts."""
    match value:
        case np.generic():
            return encode_values(value.item())
        case float() if not math.isfinite(value):
            return {"$": "float", "value": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case tuple() | list():
            return [encode_values(item) for item in value]
        case dict():
            return {key: encode_values(item) for key, item in value.items()}
        case np.ndarray():
            return _encode_array(value)
        case datetime():
            zone = getattr(value.tzinfo, "key", None)
            return {"$": "datetime", "value": value.isoformat(), "zone": zone}
        case date():
            return {"$": "date", "value": value.isoformat()}
        case timedelta():
            return {"$": "duration", "microseconds": value // timedelta(microseconds=1)}
        case pl.Series():
            return encode_values(value.to_frame()) | {"$": "series"}
        case pl.DataFrame():
            # The oldest layout copies strings; a string view may keep rows that were sliced away.
            buffer = value.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest())
            return {"$": "frame", "data": _compress_bytes(buffer.getvalue())}
    raise TypeError(f"{type(value).__name__} has no record in _serialization/schema")


def decode_values(value: Any) -> Any:
    """Invert `encode_values`. Sequences become tuples."""
    match value:
        case list():
            return tuple(map(decode_values, value))
        case {"$": "float", "value": text}:
            return float(text)
        case {"$": "array", "dtype": dtype, "shape": shape, "data": data}:
            target_dtype = _ARRAY_DTYPES[dtype]
            planes = np.frombuffer(_decompress_text(data), np.uint8).reshape(int(dtype[-1]), -1)
            return planes.T.ravel().view(dtype).reshape(shape).astype(target_dtype)
        case {"$": "datetime", "value": text, "zone": zone}:
            moment = datetime.fromisoformat(text)
            return moment.astimezone(ZoneInfo(zone)) if zone else moment
        case {"$": "date", "value": text}:
            return date.fromisoformat(text)
        case {"$": "duration", "microseconds": count}:
            return timedelta(microseconds=count)
        case {"$": "frame" | "series" as type_name, "data": data}:
            frame = pl.read_ipc_stream(io.BytesIO(_decompress_text(data)))
            return frame if type_name == "frame" else frame.to_series()
        case dict():
            return {key: decode_values(item) for key, item in value.items()}
    return value


def _encode_array(array: Array) -> dict[str, Any]:
    if array.dtype.kind in "iu":
        magnitude = max(int(array.max(initial=0)), -1 - int(array.min(initial=0)))
        dtype = np.min_scalar_type(-1 - magnitude).newbyteorder("<")
    else:
        dtype = np.dtype({"b": "|b1", "f": "<f8"}[array.dtype.kind])
    # Byte planes compress better, because neighbouring values share their high bytes.
    planes = array.astype(dtype).ravel().view(np.uint8).reshape(-1, dtype.itemsize).T
    data = _compress_bytes(planes.tobytes())
    return {"$": "array", "dtype": dtype.str, "shape": list(array.shape), "data": data}


def _compress_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _decompress_text(text: str) -> bytes:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(text), _MAX_DECOMPRESSED_BYTES)
    if not decompressor.eof:
        raise ValueError("an array is truncated, or is larger than 2 GiB")
    return data
