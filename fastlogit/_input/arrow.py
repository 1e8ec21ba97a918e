"""Arrow's column types as numbers or labels, and which of its dictionaries have an order that means something."""

from __future__ import annotations

from collections.abc import Container
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from .._errors import UnusableColumn
from .columns import Factor, factor_from

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_text(kind: Any) -> bool:
    return kind in _TEXT


def is_number(kind: Any) -> bool:
    return any(is_kind(kind) for is_kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _is_bytes(kind: Any) -> bool:
    return kind in _BYTES or bool(pa.types.is_fixed_size_binary(kind))


def _is_label(kind: Any) -> bool:
    return is_text(kind) or is_number(kind) or _is_bytes(kind) or kind == pa.bool_()


def is_from_pandas(kind: Any) -> bool:
    """Periods and intervals, which Arrow holds as bare numbers."""
    return str(getattr(kind, "extension_name", "")).startswith("pandas.")


def with_pandas_categories(table: Any) -> Any:
    """Make dictionaries of the columns that pandas noted as categorical, ordered where they list its categories.

    Parquet keeps a dictionary only of text. Other categories come back as plain values, in no order.
    """
    for column in (table.schema.pandas_metadata or {}).get("columns", ()):
        place = table.schema.get_field_index(column.get("field_name") or "")
        # pandas gives the same note to an Arrow dictionary that it merely held, but with no count of categories.
        if place < 0 or column["pandas_type"] != "categorical" or not column["metadata"]:
            continue
        values, count = table.column(place), column["metadata"].get("num_categories")
        if not pa.types.is_dictionary(values.type):
            table = with_column(table, place, as_dictionary(values))
        elif not column["metadata"].get("ordered") and all(len(chunk.dictionary) == count for chunk in values.chunks):
            table = with_column(table, place, _with_order(values, True))
    return table


def lost_orders(schema: Any, unlisted: Container[str] = ()) -> dict[str, bool]:
    """The columns that were ordered categories and have no order now, and whether each may be text.

    ``unlisted`` are dictionaries whose categories a file does not list. A column that is absent is in folders' names.
    """
    kinds = dict(zip(schema.names, schema.types, strict=True))
    notes = (schema.pandas_metadata or {}).get("columns", ())
    noted = [note.get("field_name") or note["name"] for note in notes if (note.get("metadata") or {}).get("ordered")]
    marked = [name for name, kind in kinds.items() if getattr(kind, "ordered", False)]
    lost = [name for name in dict.fromkeys(noted + marked) if name in unlisted or name not in marked]
    values = {name: getattr(kind, "value_type", kind) for name, kind in kinds.items()}
    return {name: name not in values or is_text(values[name]) for name in lost}


def with_column(table: Any, place: int, values: Any) -> Any:
    return table.set_column(place, table.field(place).with_type(values.type), values)


def _with_order(coded: Any, ordered: bool) -> Any:
    chunks = [pa.DictionaryArray.from_arrays(one.indices, one.dictionary, ordered=ordered) for one in coded.chunks]
    return pa.chunked_array(chunks, pa.dictionary(coded.type.index_type, coded.type.value_type, ordered))


def as_dictionary(values: Any) -> Any:
    """In no order. A type that cannot be categories stays as it is, to be refused by name if the column is used."""
    values = in_plain_layout(values)
    if pa.types.is_dictionary(kind := values.type):
        return _with_order(values, False)
    may_be_levels = _is_label(kind) or pa.types.is_temporal(kind)
    return values.dictionary_encode() if may_be_levels else values


def in_plain_layout(values: Any, keep_decimals: bool = True) -> Any:
    """The same values, in a type that Arrow's functions all take."""
    if pa.types.is_run_end_encoded(values.type):
        return in_plain_layout(pc.run_end_decode(values), keep_decimals)
    if pa.types.is_dictionary(kind := values.type):
        wanted = pa.dictionary(kind.index_type, _plain_type(kind.value_type), kind.ordered)
    else:
        wanted = pa.float64() if pa.types.is_decimal(kind) and not keep_decimals else _plain_type(kind)
    return values if wanted == kind else values.cast(wanted)


def _plain_type(kind: Any) -> Any:
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if getattr(kind, "extension_name", None) == "arrow.bool8":
        return pa.int8()
    plainer = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary(), pa.float16(): pa.float32()}
    return next((wanted for found, wanted in plainer.items() if found == kind), kind)


def read_labels(values: Any, name: str, as_labels: bool) -> Factor:
    """Text, or a dictionary. An unordered one lists its values as they first appeared, so those are sorted."""
    kind, is_coded = values.type, pa.types.is_dictionary(values.type)
    if as_labels and getattr(kind, "extension_name", None) == "arrow.uuid":
        coded = _unified(values.cast(kind.storage_type).dictionary_encode())
        levels = [UUID(bytes=level) for level in coded.dictionary.to_pylist()]
    elif is_coded or _is_label(kind) or (as_labels and pa.types.is_time(kind)):
        coded = _unified(values if is_coded else values.dictionary_encode())
        levels = _levels(coded.dictionary, name, as_labels or is_coded)
    else:
        raise UnusableColumn(f"{name} has the Arrow type {kind}; convert it to numbers or text")
    codes = coded.indices.fill_null(-1).to_numpy()
    return factor_from(levels, codes, sort=is_coded and not kind.ordered, declared=is_coded)


def _levels(distinct: Any, name: str, as_labels: bool) -> list[Any]:
    if pa.types.is_timestamp(distinct.type) or pa.types.is_duration(distinct.type):
        return list(distinct.to_numpy(zero_copy_only=False))  # Python's own types have no nanoseconds
    if is_from_pandas(distinct.type):
        return list(distinct.to_pandas())
    must_be_text = _is_bytes(distinct.type) and not as_labels
    try:
        return list((distinct.cast(pa.large_string()) if must_be_text else distinct).to_pylist())
    except pa.ArrowInvalid:
        raise UnusableColumn(f"{name} holds bytes that are not UTF-8 text; decode them") from None


def _unified(coded: Any) -> Any:
    if coded.num_chunks > 1 and any(chunk.dictionary.null_count for chunk in coded.chunks):
        coded = coded.cast(coded.type.value_type).dictionary_encode()  # Arrow cannot unify dictionaries with nulls
    wide = coded.cast(pa.dictionary(pa.int32(), coded.type.value_type))  # the levels may add up to more than fit
    if coded.type.ordered and wide.num_chunks > 1:  # the first chunk decides the order, and may lack some levels
        wide = pa.chunked_array([max(wide.chunks, key=lambda chunk: len(chunk.dictionary))[:0], *wide.chunks])
    return wide.unify_dictionaries().combine_chunks()
