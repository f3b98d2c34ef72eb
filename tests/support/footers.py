"""Take a Parquet footer apart and put it together again, in plain Python and with no knowledge of its fields.

A struct is a dict from ids to pairs of kind and value. A list is a pair of its items' kind and the items.
"""

from io import BytesIO

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12


def _read_varint(source):
    (byte,) = source.read(1)
    return byte if byte < 0x80 else byte - 0x80 + 0x80 * _read_varint(source)


def _read(source, kind):
    if kind in (I16, I32, I64):
        number = _read_varint(source)
        return -(number + 1) // 2 if number % 2 else number // 2
    if kind == BINARY:
        return source.read(_read_varint(source))
    if kind == LIST:
        count, kind = divmod(source.read(1)[0], 16)
        return kind, [_read(source, kind) for _ in range(_read_varint(source) if count == 15 else count)]
    if kind != STRUCT:
        return source.read({BYTE: 1, DOUBLE: 8}.get(kind, 0))
    fields, id = {}, 0
    while byte := source.read(1)[0]:
        id = id + byte // 16 if byte // 16 else _read(source, I16)
        fields[id] = byte % 16, _read(source, byte % 16)
    return fields


def _varint(number):
    return bytes([number]) if number < 0x80 else bytes([number % 0x80 + 0x80]) + _varint(number // 0x80)


def _written(kind, value):
    if kind in (I16, I32, I64):
        return _varint(2 * value if value >= 0 else -2 * value - 1)
    if kind == BINARY:
        return _varint(len(value)) + value
    if kind == LIST:
        kind, items = value
        return bytes([0xF0 + kind]) + _varint(len(items)) + b"".join(_written(kind, item) for item in items)
    if kind != STRUCT:
        return value
    # Ids are spelled out, as Thrift allows and no writer does.
    fields = (bytes([field[0]]) + _written(I16, id) + _written(*field) for id, field in value.items())
    return b"".join(fields) + b"\0"


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


def rewritten(data, change):
    """A file's bytes, after `change` has been called with its footer."""
    change(footer := _read(BytesIO(data[footer_start(data) :]), STRUCT))
    text = _written(STRUCT, footer)
    return data[: footer_start(data)] + text + len(text).to_bytes(4, "little") + b"PAR1"


def structs_in(kind, value):
    if kind == STRUCT:
        yield value
        for field in value.values():
            yield from structs_in(*field)
    elif kind == LIST:
        for item in value[1]:
            yield from structs_in(value[0], item)
