"""Conversion between the package's state classes and the records of the file format."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import msgspec


class Record(
    msgspec.Struct,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="record",
    tag=lambda name: name.removesuffix("Record"),
):
    """One object in a file. Its tag and field names are the format.

    A field is copied from and to the state attribute of the same name. After renaming an
    attribute, keep its name in files with `msgspec.field(name=...)`. A field's default is its
    value in the files that were written before it existed.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Binding:
    state_class: type
    record_class: type[Record]
    transient: Collection[str]
    subject_fields: Collection[str]
    redact: Callable[[Any], Any] | None
    is_writable: bool


_BINDINGS: dict[type, _Binding] = {}
"""By state class, and by record class."""


def bind_state_class[R: Record](
    state_class: type,
    *,
    transient: Collection[str] = (),
    subject_fields: Collection[str] = (),
    redact: Callable[[Any], Any] | None = None,
    is_writable: bool = True,
) -> Callable[[type[R]], type[R]]:
    """Bind a record to the dataclass that it stores.

    Parameters
    ----------
    transient
        Attributes that are never saved, and load as the dataclass's default.
    subject_fields
        Fields that describe single subjects. They are saved only with `include_subjects=True`,
        and otherwise load as the record's default.
    redact
        Maps the state to the state that is saved in its place.
    is_writable
        False for a record that only a migration produces, because it reveals subjects.
    """

    def register_record(record_class: type[R]) -> type[R]:
        _BINDINGS[state_class] = _BINDINGS[record_class] = _Binding(
            state_class=state_class,
            record_class=record_class,
            transient=transient,
            subject_fields=subject_fields,
            redact=redact,
            is_writable=is_writable,
        )
        return record_class

    return register_record


def convert_from_state(state: Any, *, include_subjects: bool) -> Any:
    """Return `state` with each bound object replaced by the dictionary of its record."""

    def convert_value(value: Any) -> Any:
        if (binding := _BINDINGS.get(type(value))) is None:
            if isinstance(value, dict):
                return {key: convert_value(item) for key, item in value.items()}
            return tuple(map(convert_value, value)) if isinstance(value, tuple | list) else value
        record_class = binding.record_class
        _require_complete(binding)
        value = value if binding.redact is None else binding.redact(value)
        names = zip(
            record_class.__struct_fields__, record_class.__struct_encode_fields__, strict=True
        )
        return {"record": record_class.__struct_config__.tag} | {
            saved_name: convert_value(getattr(value, name))
            for name, saved_name in names
            if include_subjects or name not in binding.subject_fields
        }

    return convert_value(state)


def convert_to_state(record: Any, finalize: Callable[[Any], Any]) -> Any:
    """Return `record` with each record replaced by `finalize` of the object that it stores."""
    if isinstance(record, tuple):
        return tuple(convert_to_state(item, finalize) for item in record)
    if isinstance(record, dict):
        return {key: convert_to_state(item, finalize) for key, item in record.items()}
    if not isinstance(record, Record):
        return record
    binding = _BINDINGS[type(record)]
    # Public constructors take users' arguments, which need not be the fields.
    state: Any = object.__new__(binding.state_class)
    for field in dataclasses.fields(state):
        if field.name not in binding.transient:
            value = convert_to_state(getattr(record, field.name), finalize)
        elif field.default_factory is dataclasses.MISSING:
            value = field.default
        else:
            value = field.default_factory()
        object.__setattr__(state, field.name, value)
    return finalize(state)


def _require_complete(binding: _Binding) -> None:
    """Refuse to lose state silently, or to write what reveals subjects."""
    state_name, record_name = binding.state_class.__name__, binding.record_class.__name__
    if not binding.is_writable:
        raise TypeError(f"{state_name} reveals subjects, and must be redacted before saving")
    attributes = {field.name for field in dataclasses.fields(binding.state_class)}
    if names := attributes ^ {*binding.record_class.__struct_fields__, *binding.transient}:
        raise TypeError(
            f"{state_name} and {record_name} in _serialization/schema differ in {sorted(names)}"
        )
