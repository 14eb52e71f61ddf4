"""A vector in as few bytes as hold it exactly, so that a sparse or coarse gradient is cheap to send.

The first byte says how the rest gives the places of the numbers that are not zero, and how it gives their values.
"""

import numpy as np

from medianrl.core.arrays import Floats

_EVERYWHERE, _BITMAP, _INDICES = range(3)
_DOUBLES, _SINGLES, _SIGNS = range(3)


def pack(vector: Floats) -> bytes:
    (places,) = np.nonzero(is_sent := vector != 0)
    values, kind = vector[places], _DOUBLES
    with np.errstate(over="ignore"):
        if len(values) and (abs(values) == abs(values[0])).all():
            kind = _SIGNS
        elif (values.astype("<f4") == values).all():
            kind = _SINGLES
    forms = [
        (_BITMAP, np.packbits(is_sent).tobytes() + _encode(values, kind)),
        (_INDICES, np.r_[len(places), places].astype("<u4").tobytes() + _encode(values, kind)),
    ]
    if kind != _SIGNS or len(values) == len(vector):
        forms.append((_EVERYWHERE, _encode(vector, kind)))
    form, body = min(forms, key=lambda each: len(each[1]))
    return bytes([3 * form + kind]) + body


def _encode(values: Floats, kind: int) -> bytes:
    if kind == _SIGNS:
        return abs(values[:1]).astype("<f8").tobytes() + np.packbits(values < 0).tobytes()
    return values.astype("<f4" if kind == _SINGLES else "<f8").tobytes()


def unpack(packed: bytes, size: int) -> Floats:
    """Raises ValueError unless the bytes hold a vector of that size. It allocates nothing on their word."""
    if not packed or packed[0] >= 9:
        raise ValueError("it has no known form")
    (form, kind), body = divmod(packed[0], 3), np.frombuffer(packed, np.uint8, offset=1)
    places, end = np.arange(size), 0
    if form == _BITMAP:
        end = -(-size // 8)
        places = np.flatnonzero(np.unpackbits(body[:end]))
    elif form == _INDICES:
        end = 4 + 4 * int.from_bytes(packed[1:5], "little")
        places = body[4:end].view("<u4").astype(np.intp)
    count, rest = len(places), body[end:]
    if len(body) != end + (8 * count, 4 * count, 8 + -(-count // 8))[kind] or places.max(initial=0) >= size:
        raise ValueError("its length is wrong")
    vector = np.zeros(size)
    with np.errstate(invalid="ignore"):
        if kind == _SIGNS:
            vector[places] = rest[:8].view("<f8") * (1.0 - 2 * np.unpackbits(rest[8:], count=count))
        else:
            vector[places] = rest.view("<f4" if kind == _SINGLES else "<f8")
    return vector
