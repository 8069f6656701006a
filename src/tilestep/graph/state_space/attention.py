"""Linear attention as a scan over steps, and as one over chunks of steps.

Both take arrays of (batch, steps, heads, ...), in which each head has several rows of `q`.
"""

from __future__ import annotations

import numpy as np

from tilestep.graph.array import Array
from tilestep.graph.functions import concatenate, einsum, exp, fma, moveaxis, pad, where, zeros
from tilestep.graph.scan import scan

CHUNK = 4  # steps; the work within a chunk grows with its square


def by_steps(first: Array, scale: float, every_state: bool, **xs: Array) -> tuple[Array, ...]:
    if "decay" in xs:
        xs["decay"] = exp((xs["decay"][..., None] if xs["decay"].ndim == 3 else xs["decay"]).astype(first.dtype))

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        state, y = _attend(*carry, **{name: each.astype(first.dtype) for name, each in zip(xs, row, strict=True)})
        return [state], [(y * scale).astype(xs["q"].dtype), *[state] * every_state]

    (last,), (y, *states) = scan(step, [first], [moveaxis(x, 1, 0) for x in xs.values()])
    return moveaxis(y, 0, 1), last, *[moveaxis(x, 0, 1) for x in states]


def _attend(
    state: Array, q: Array, k: Array, v: Array, decay: Array | None = None, beta: Array | None = None
) -> tuple[Array, Array]:
    """One step. The state is (batch, heads, keys, values), and each head has several rows of `q`."""

    def read(rows: Array, state: Array) -> Array:
        return einsum("bhrk,bhkv->bhrv", rows, state)

    def written(update: Array) -> Array:
        return fma(k[..., None], update, state if decay is None else state * decay[..., None])

    key, value = k[:, :, None], v[:, :, None]
    if beta is None:
        return (new := written(value)), read(q, new)
    # One pass over the old state reads it for the key and the queries. The decay goes on a smaller factor.
    rows = concatenate([key, q], 2)
    if decay is None or decay.shape[-1] == 1:
        found = read(rows, state) if decay is None else read(rows, state) * decay[..., None]
    else:
        found = read(rows * decay[:, :, None], state)
    update = beta[..., None, None] * (value - found[:, :, :1])
    return written(update), found[:, :, 1:] + (q * key).sum(-1, keepdims=True) * update


def by_chunks(
    first: Array, scale: float, q: Array, k: Array, v: Array, decay: Array | None = None, beta: Array | None = None
) -> tuple[Array, ...]:
    """The state is read and written once a chunk, by matrix products. Within one, steps meet through their keys."""
    (batch, steps, heads, _), wide, dtype = v.shape, first.dtype, q.dtype

    def chunked(x: Array) -> Array:
        """(chunks, batch, heads, steps, ...). A step of zeros leaves the state alone."""
        x = pad(x, [(0, -steps % CHUNK if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(batch, x.shape[1] // CHUNK, CHUNK, *x.shape[2:]).transpose(1, 0, 3, 2, *range(4, x.ndim + 1))

    q, k, v = map(chunked, (q, k, v))
    # What is left at step t of the chunk's first state, and then of what each of its steps wrote.
    times, writers, between = np.ogrid[:CHUNK, -1:CHUNK, :CHUNK]
    logs = chunked(zeros((batch, steps, heads), wide) if decay is None else decay.astype(wide))[..., None, None, :]
    left = exp(where((writers < between) & (between <= times), logs, 0).sum(-1))

    def overlaps(rows: Array) -> Array:
        products = einsum("nbhtrk,nbhsk->nbhtrs", rows.astype(wide), k.astype(wide))
        return where(between <= times, products * left[..., None, 1:], 0)

    xs = [q, k, v, left, overlaps(q), *([] if beta is None else [chunked(beta), overlaps(k[..., None, :])])]

    def chunk(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        (state,), (q, k, v, left, for_queries, *delta) = carry, [x.astype(wide) for x in row]
        rows = concatenate([k[..., None, :], q], 3) if delta else q
        found = einsum("bhtrk,bhkv->bhtrv", rows, state) * left[..., 0, None, None]
        updates = _solved(v - found[..., 0, :], *delta) if delta else v
        # The mask stands after the product, or a NaN would reach the steps before it.
        earlier = where((between <= times)[..., None], for_queries[..., None] * updates[:, :, None, None], 0)
        y = found[..., 1 if delta else 0 :, :] + earlier.sum(-2)
        written = einsum("bhtk,bhtv->bhkv", k, updates * left[:, :, -1, 1:, None])
        return [fma(state, left[:, :, -1, :1, None], written)], [moveaxis(y * scale, 2, 0).astype(dtype)]

    (last,), (y,) = scan(chunk, [first], xs)
    return moveaxis(y.reshape(y.shape[0] * CHUNK, *y.shape[2:])[:steps], 0, 1), last


def _solved(errors: Array, beta: Array, overlaps: Array) -> Array:
    """The delta rule's updates in a chunk: each step's error, less what the steps before it have made good."""

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        (updates,), (error, beta, overlaps, is_now) = carry, row
        update = beta[..., None, None] * (error[:, :, None] - einsum("bhrs,bhsv->bhrv", overlaps, updates))
        return [where(is_now[:, None], update, updates)], []

    xs = [moveaxis(x, 2, 0) for x in (errors, beta, overlaps)]
    return scan(step, [zeros(errors.shape, errors.dtype)], [*xs, np.eye(CHUNK, dtype=bool)]).carry[0]
