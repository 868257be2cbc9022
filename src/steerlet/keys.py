"""Random draws keyed by what is drawn.

A draw is a hash of its key, so it has no state to save, and depends on no rank, batch size, prefetching or library
version. Stored runs resume by these values: never change them.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Key = tuple[int | str, ...]


def _bytes(key: Key, count: int) -> bytes:
    return hashlib.shake_128(json.dumps(key).encode()).digest(count)


def integer(*key: int | str) -> int:
    """A number in [0, 2^63)."""
    return int.from_bytes(_bytes(key, 8), "little") >> 1


def uniforms(key: Key, count: int) -> NDArray[np.float64]:
    """Independent uniforms, strictly between 0 and 1. A longer draw starts with the shorter one."""
    bits = np.frombuffer(_bytes(key, 8 * count), dtype="<u8") >> np.uint64(12)
    return (bits + 0.5) / 2.0**52


def permutation(key: Key, count: int) -> NDArray[np.intp]:
    return np.argsort(uniforms(key, count), kind="stable")


def digest(value: object) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def normals(key: Key, count: int) -> NDArray[np.float64]:
    """Independent standard normals, by the Box-Muller transform."""
    radius, angle = uniforms(key, 2 * count).reshape(-1, 2).T
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
