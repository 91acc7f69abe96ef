"""GPU kernels for the steps between the products. Each reads its input once. Importing this needs Triton.

Offsets are 64-bit, since a large batch of neurons has over 2^31 values. Counts that change from batch to batch are
not specialised on, or each would compile a kernel anew.
"""

import triton
import triton.language as tl


@triton.jit
def add_and_normalise(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    narrow: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """One row each: total = x + addend, and out = narrow = its norm. `addend`, `total` and `narrow` may be None."""
    column = tl.arange(0, columns)
    inside, places = column < width, tl.program_id(0).to(tl.int64) * width + column
    values = tl.load(x + places, inside, 0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + places, inside, 0).to(tl.float32)
    if total is not None:
        tl.store(total + places, values, inside)
    values = tl.where(inside, values - tl.sum(values) / width, 0)
    values /= tl.sqrt_rn(tl.sum(values * values) / width + epsilon)
    values = values * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    tl.store(out + places, values, inside)
    if narrow is not None:
        tl.store(narrow + places, values, inside)


@triton.jit
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    causal: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One head of one input each, with a running softmax over tiles that are as small as a sentence."""
    number, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start = tl.load(offsets + number).to(tl.int64)
    length = tl.load(offsets + number + 1) - start
    column, steps = head * width + tl.arange(0, columns)[None, :], tl.arange(0, tile)
    inside = column < (head + 1) * width
    for first in range(0, length, tile):
        asking = first + steps[:, None]
        queries = tl.load(query + (start + asking) * query_stride + column, inside & (asking < length), 0)
        top, total = tl.full((tile, 1), -1e30, tl.float32), tl.zeros((tile, 1), tl.float32)
        mixed = tl.zeros((tile, columns), tl.float32)
        for other in range(0, tl.minimum(first + tile, length) if causal else length, tile):
            rows, asked = other + steps[:, None], other + steps[None, :]
            keys = tl.load(key + (start + rows) * key_stride + column, inside & (rows < length), 0)
            values = tl.load(value + (start + rows) * value_stride + column, inside & (rows < length), 0)
            seen = (asked <= asking) if causal else (asked < length)
            scores = tl.where(seen, tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            shares, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
            top, total = new_top, total * decay + tl.sum(shares, 1, keep_dims=True)
            mixed = tl.dot(shares.to(values.dtype), values, mixed * decay)
        tl.store(out + (start + asking) * (heads * width) + column, mixed / total, inside & (asking < length))


@triton.jit
def _pooled(
    x: tl.tensor,
    members: tl.tensor,
    bags: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    width: tl.constexpr,
    maximum: tl.constexpr,
) -> tl.tensor:
    """A row for each of the `spans`, and zeros for those from `count` on."""
    bag = tl.load(bags + spans, spans < count, 0)
    lengths = tl.load(bags + spans + 1, spans < count, 0) - bag
    places = tl.load(members + bag).to(tl.int64) * width + column
    pooled = tl.load(x + places, (lengths > 0) & (column < width), 0).to(tl.float32)
    for step in range(1, tl.max(lengths)):
        more = (lengths > step) & (column < width)
        values = tl.load(x + places + step * width, more, 0).to(tl.float32)
        if maximum:
            pooled = tl.where(more, tl.maximum(pooled, values, tl.PropagateNan.ALL), pooled)
        else:
            pooled += values
    return pooled if maximum else pooled / tl.maximum(lengths, 1).to(tl.float32)


@triton.jit(do_not_specialize=["whole", "count"], do_not_specialize_on_alignment=["norms"])
def pool_and_measure(
    x: tl.tensor,
    members: tl.tensor,
    bags: tl.tensor,
    whole: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    pieces: tl.tensor,
    vectors: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
    rows: tl.constexpr,
    maximum: tl.constexpr,
) -> None:
    """Pool `count` spans. The first `whole` are measured, and cast into `vectors` if given. The others are `pieces`.

    Each program takes every so many tiles of `rows` spans, and leaves its own part of the `sums`.
    """
    program, column = tl.program_id(0), tl.arange(0, columns)[None, :]
    inside = column < width
    shift = _pooled(x, members, bags, tl.zeros((1, 1), tl.int32), count, column, width, maximum)
    total = tl.zeros((1, columns), tl.float32)
    squares, unit_sum, unit_squares = total, total, total
    for first in range(program * rows, count, tl.num_programs(0) * rows):
        spans = first + tl.arange(0, rows).to(tl.int64)[:, None]
        pooled, is_whole = _pooled(x, members, bags, spans, count, column, width, maximum), spans < whole
        tl.store(pieces + (spans - whole) * width + column, pooled, (spans >= whole) & (spans < count) & inside)
        if vectors is not None:
            tl.store(vectors + spans * width + column, pooled, is_whole & inside)
        norm = tl.sqrt_rn(tl.sum(pooled * pooled, 1, keep_dims=True))
        tl.store(norms + spans, norm, is_whole)
        moved = tl.where(is_whole, pooled - shift, 0)
        unit = tl.where(is_whole, pooled * (1 / tl.where(norm > 0, norm, 1)), 0)
        total += tl.sum(moved, 0, keep_dims=True)
        squares += tl.sum(moved * moved, 0, keep_dims=True)
        unit_sum += tl.sum(unit, 0, keep_dims=True)
        unit_squares += tl.sum(unit * unit, 0, keep_dims=True)
    own = sums + program * 5 * width + column
    tl.store(own, tl.where(program == 0, shift, 0), inside)
    tl.store(own + width, total, inside)
    tl.store(own + 2 * width, squares, inside)
    tl.store(own + 3 * width, unit_sum, inside)
    tl.store(own + 4 * width, unit_squares, inside)
