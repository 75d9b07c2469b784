"""Arrow's nested values, as the JSON values that they were made from.

A column of objects is stored as a struct with the keys of all its rows, and each row has null for
the keys that it lacked. A null that was written looks the same, so it is dropped too. Maps and the
JSON type store each row's own keys, and keep their nulls.
"""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from quartet_coordinator.data.json_values import parse_json

Converter = Callable[[Any], Any]


class _Unpadded(dict[str, Any]):
    null_keys: tuple[str, ...] = ()


def with_nulls(value: Any) -> Any:
    """Restores a struct's null keys, so that a setting can name one that is null in some rows."""
    return dict.fromkeys(value.null_keys) | value if isinstance(value, _Unpadded) else value


def as_json(value: Any) -> Any:
    """Returns a value as its data set would give it, but with null for what JSON cannot hold."""
    if isinstance(value, dict):
        return {key: as_json(part) for key, part in with_nulls(value).items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    is_lost = isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value))
    return None if is_lost else value


def _unpadded(fields: dict[str, Any]) -> dict[str, Any]:
    if not (null_keys := tuple(key for key, value in fields.items() if value is None)):
        return fields
    unpadded = _Unpadded((key, value) for key, value in fields.items() if value is not None)
    unpadded.null_keys = null_keys
    return unpadded


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        # `datasets` stores text such as 007 without quotes, because its own parser accepts that.
        return text


def _object(pairs: list[tuple[Any, Any]], convert: Converter | None) -> dict[str, Any]:
    mapping = {str(key): _converted(value, convert) for key, value in pairs}
    if len(mapping) < len(pairs):
        raise ValueError("a map has the same key twice")
    return mapping


def _converted(value: Any, convert: Converter | None) -> Any:
    return value if value is None or convert is None else convert(value)


def _converter(kind: Any) -> Converter | None:
    """Returns a converter for what `to_pylist` gives of a type, or None if it needs none."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return _parsed
    if isinstance(kind, pa.StructType):
        convert_fields = record_converter(kind)
        return lambda fields: _unpadded(convert_fields(fields))
    if isinstance(kind, pa.MapType):
        convert_item = _converter(kind.item_type)
        return lambda pairs: _object(pairs, convert_item)
    if isinstance(kind, pa.DictionaryType):
        return _converter(kind.value_type)
    # Each of Arrow's five list types has this attribute.
    if hasattr(kind, "value_field") and (convert := _converter(kind.value_type)):
        return lambda items: [_converted(item, convert) for item in items]
    return None


def record_converter(fields: Iterable[Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Returns a converter for rows, which keeps top-level nulls and may raise ValueError."""
    converters = {field.name: convert for field in fields if (convert := _converter(field.type))}
    return lambda record: (
        record | {name: _converted(record[name], convert) for name, convert in converters.items()}
    )
