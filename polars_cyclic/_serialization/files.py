"""Reading and writing the JSON document of a saved model: its header, checksum and atomicity."""

import hashlib
import io
import json
import os
import re
import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import polars as pl

from polars_cyclic._errors import ArgumentError, CyclicError, DataError

type File = str | os.PathLike[str] | IO[bytes] | IO[str]

FORMAT = "polars-cyclic model"
VERSION = 2

_HEADER_LENGTH = 1024
_HEADER_PATTERN = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())


def write_document(model: dict[str, Any], file: File) -> None:
    """Write `model`, which holds only JSON values. A path is replaced atomically."""
    header = {"format": FORMAT, "version": VERSION, "polars": pl.__version__}
    document = header | {"sha256": _compute_checksum(model), "model": model}
    text = json.dumps(document, allow_nan=False) + "\n"
    try:
        if _is_path(file, "write"):
            _replace_file(Path(os.path.realpath(file)), text)  # type: ignore[arg-type]
        else:
            is_text = isinstance(file, io.TextIOBase) or hasattr(file, "encoding")
            file.write(text if is_text else text.encode())  # type: ignore[union-attr, arg-type]
    except OSError as error:
        message = f"could not save to {_describe_file(file)}: {error.strerror or error}"
        raise CyclicError(message, code="io_error") from error


def read_document(file: File) -> dict[str, Any]:
    """Return the document, after checking its header, version and checksum."""
    name = _describe_file(file)
    try:
        document = json.loads(_read_content(file))
    except OSError as error:
        message = f"could not read {name}: {error.strerror or error}"
        raise CyclicError(message, code="io_error") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise build_damage_error(file) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _build_format_error(file)
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"{name} is in a newer format (version {version}) than this release reads ({VERSION})",
            "upgrade polars-cyclic",
            code="newer_format",
        )
    is_known = isinstance(version, int) and version >= 1
    if not is_known or document.get("sha256") != _compute_checksum(document.get("model")):
        raise build_damage_error(file)
    return document


def build_damage_error(file: File) -> DataError:
    return DataError(
        f"{_describe_file(file)} is damaged: it is truncated, or was edited after saving",
        "restore the file, or fit and save the model again",
        code="invalid_file",
    )


def _build_format_error(file: File) -> DataError:
    message = f"{_describe_file(file)} is not a saved polars-cyclic model"
    return DataError(message, code="invalid_file")


def _is_path(file: object, method: str) -> bool:
    is_path = isinstance(file, str | os.PathLike)
    if not is_path and not hasattr(file, method):
        raise ArgumentError(f"`path` must be a path or a file object, not {type(file).__name__}")
    return is_path


def _describe_file(file: File) -> str:
    is_path = isinstance(file, str | os.PathLike)
    return str(file if is_path else getattr(file, "name", "the file object"))


def _read_content(file: Any) -> bytes:
    """Read the whole file only if it starts with the header."""

    def to_bytes(data: bytes | str) -> bytes:
        return data.encode() if isinstance(data, str) else data

    with open(file, "rb") if _is_path(file, "read") else nullcontext(file) as stream:
        header = b""
        while len(header) < _HEADER_LENGTH and (data := stream.read(_HEADER_LENGTH)):
            header += to_bytes(data)
        if not _HEADER_PATTERN.search(header):
            raise _build_format_error(file)
        return header + to_bytes(stream.read())


def _replace_file(target: Path, text: str) -> None:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x", encoding="utf-8") as stream:
            if target.is_file():
                partial.chmod(target.stat().st_mode)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        if partial.exists():
            partial.unlink()


def _compute_checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
