"""What the instructions of `ptx` do, in NumPy, for Triton's interpreter."""

from typing import Any

import numpy as np
import triton.language as tl

Array = np.ndarray[Any, Any]


def load_words(pointers: Any) -> tuple[Any, ...]:
    _check_alignment(pointers)
    words = pointers.to(tl.pointer_type(tl.int32))
    return tuple(tl.load(words + index) for index in range(4))


stream_words = load_words


def store_floats(pointers: Any, values: Any, mask: Any) -> None:
    _check_alignment(pointers)
    for index, value in enumerate(values):
        tl.store(pointers + index, value, mask)


def permute_bytes(low: Any, high: Any, selectors: Any) -> Any:
    low, high, selectors = _words(low, high, selectors)
    choices = np.stack([low, high], 1).view(np.int8)
    nibbles = selectors[:, None] >> 4 * np.arange(4)
    picked = np.take_along_axis(choices, nibbles & 7, 1)
    return _tensor(np.where(nibbles & 8, picked >> 7, picked).view(np.int32))


def pair_of(low: Any, high: Any, dtype: Any) -> Any:
    return _pairs(np.stack([_array(low), _array(high)], 1), dtype)


def multiply_add(pairs: Any, scales: Any, offsets: Any, dtype: Any) -> Any:
    values, scales, offsets = (_floats(words, dtype) for words in _words(pairs, scales, offsets))
    return _pairs(values * scales + offsets, dtype)


def multiply_fragments(upper: Any, lower: Any, others: Any, sums: Any, dtype: Any) -> Any:
    def matrix(pairs: Any) -> Array:
        """As [warp, row, column]."""
        return _floats(np.stack(_words(*pairs), 1), dtype).reshape(-1, 8, 32)

    columns = matrix(others).swapaxes(1, 2)
    products = np.hstack([(matrix(rows) @ columns).reshape(-1, 2) for rows in (upper, lower)])
    return tuple(_tensor(_array(old) + new) for old, new in zip(sums, products.T, strict=True))


def exchange(values: Any, distance: Any) -> Any:
    array = _array(values)
    return _tensor(array[np.arange(len(array)) ^ int(distance)])


def add_warps(sums: Any, thread: Any, warps: Any) -> Any:
    totals = np.stack([_array(values) for values in sums], 1).reshape(int(warps), 128).sum(0)
    return _tensor(totals[_array(thread) % 128])


def _array(value: Any) -> Array:
    if isinstance(value, tl.tensor):
        return np.asarray(value.handle.data)
    return np.asarray(int(value))


def _words(*values: Any) -> list[Array]:
    return [words.astype(np.int32) for words in np.broadcast_arrays(*map(_array, values))]


def _floats(pairs: Array, dtype: Any) -> Array:
    if dtype == tl.float16:
        return pairs.view(np.float16).astype(np.float32)
    return (pairs.view(np.int16).astype(np.int32) << 16).view(np.float32)


def _pairs(values: Array, dtype: Any) -> Any:
    if dtype == tl.float16:
        return _tensor(values.astype(np.float16).view(np.int32))
    bits = values.view(np.int32)
    return _tensor((bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.int16).view(np.int32))


def _check_alignment(pointers: Any) -> None:
    if (_array(pointers) % 16).any():
        raise ValueError("the address of four words is not aligned")


def _tensor(values: Array) -> Any:
    tensor = tl.full((values.size,), 0, tl.int32 if values.dtype == np.int32 else tl.float32)
    tensor.handle.data[:] = values.ravel()
    return tensor
