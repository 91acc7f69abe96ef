"""GPU kernels for the steps between the matrix products. Each reads its input once. Importing this needs Triton.

Offsets are 64-bit, since a large batch of neurons has over 2^31 values. Triton is told not to specialise on counts that
change from batch to batch, or it would compile the kernel again for them. `columns`, and `rows` in `rotate`, are sizes
rounded up to a power of two, as Triton's ranges must be.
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
    centred: tl.constexpr,
) -> None:
    """Compute total = x + addend, and write its normalisation to both `out` and `narrow`. Each program takes one row.

    `addend`, `bias`, `total` and `narrow` may be None.
    """
    column = tl.arange(0, columns)
    inside, places = column < width, tl.program_id(0).to(tl.int64) * width + column
    values = tl.load(x + places, inside, 0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + places, inside, 0).to(tl.float32)
    if total is not None:
        tl.store(total + places, values, inside)
    if centred:
        values = tl.where(inside, values - tl.sum(values) / width, 0)
    values /= tl.sqrt_rn(tl.sum(values * values) / width + epsilon)
    values *= tl.load(weight + column, inside)
    if bias is not None:
        values += tl.load(bias + column, inside)
    tl.store(out + places, values, inside)
    if narrow is not None:
        tl.store(narrow + places, values, inside)


@triton.jit(do_not_specialize=["length_bound"])
def rotate(
    x: tl.tensor,
    stride: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    length_bound: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    half: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Apply rotary embeddings in place. Each program takes one token. `cos_sin` is (2, length_bound, half)."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :]
    own = cos_sin + tl.load(positions + token) * half + column
    cos, sin = tl.load(own, column < half), tl.load(own + length_bound * half, column < half)
    places, inside = x + token * stride + head * width + column, (head < heads) & (column < half)
    a, b = tl.load(places, inside).to(tl.float32), tl.load(places + half, inside).to(tl.float32)
    tl.store(places, a * cos - b * sin, inside)
    tl.store(places + half, b * cos + a * sin, inside)


@triton.jit(do_not_specialize=["length_bound", "before", "after"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    length_bound: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute attention with a running softmax, in tiles as small as a sentence. A program takes one head of one input.

    `bias` is None, or (heads, 2 * length_bound + 1), indexed by the key's position minus the query's.
    """
    number, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start = tl.load(offsets + number)
    length = tl.load(offsets + number + 1) - start
    start, column, steps = start.to(tl.int64), tl.arange(0, columns)[None, :], tl.arange(0, tile)
    query += start * query_stride + head * width
    key += start * key_stride + head // group * width
    value += start * value_stride + head // group * width
    out += (start * heads + head) * width
    for first in range(0, length, tile):
        query_at = first + steps[:, None]
        queries = tl.load(query + query_at * query_stride + column, (column < width) & (query_at < length), 0)
        peak, total = tl.full((tile, 1), -1e30, tl.float32), tl.zeros((tile, 1), tl.float32)
        context = tl.zeros((tile, columns), tl.float32)
        for other in range(tl.maximum(first - before, 0), tl.minimum(first + tile + after, length), tile):
            rows, key_at = other + steps[:, None], other + steps[None, :]
            keys = tl.load(key + rows * key_stride + column, (column < width) & (rows < length), 0)
            values = tl.load(value + rows * value_stride + column, (column < width) & (rows < length), 0)
            scores, gaps = tl.dot(queries, tl.trans(keys)) * scale, key_at - query_at
            seen = (key_at < length) & (gaps >= -before) & (gaps <= after)
            if bias is not None:
                scores += tl.load(bias + head * (2 * length_bound + 1) + length_bound + gaps, seen, 0)
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1, keep_dims=True)
            context = tl.dot(weights.to(values.dtype), values, context * decay)
        context /= tl.where(query_at < length, total, 1)
        tl.store(out + query_at * (heads * width) + column, context, (column < width) & (query_at < length))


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
    """Return a pooled row for each of the `spans`. Spans from `count` on get zeros."""
    bag = tl.load(bags + spans, spans < count, 0)
    lengths = tl.load(bags + spans + 1, spans < count, 0) - bag
    places = tl.load(members + bag).to(tl.int64) * width + column
    pooled = tl.load(x + places, (lengths > 0) & (column < width), 0).to(tl.float32)
    for step in range(1, tl.max(lengths)):
        more = (lengths > step) & (column < width)
        values = tl.load(x + places + step * width, more, 0).to(tl.float32)
        if maximum:
            # Zero times a value that is not finite is NaN, which no maximum can then hide.
            pooled = tl.where(more, tl.maximum(pooled, values) + 0 * pooled + 0 * values, pooled)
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
    partials: tl.tensor,
    vectors: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
    rows: tl.constexpr,
    maximum: tl.constexpr,
) -> None:
    """Pool `count` spans. The first `whole` go into the statistics and, if given, `vectors`. The rest go to `partials`.

    The programs take tiles of `rows` spans in turn, and each writes its own part of the `sums`.
    """
    program, column = tl.program_id(0), tl.arange(0, columns)[None, :]
    inside = column < width
    shift = _pooled(x, members, bags, tl.zeros((1, 1), tl.int32), count, column, width, maximum)
    total = tl.zeros((1, columns), tl.float32)
    squares, unit_sum, unit_squares = total, total, total
    for first in range(program * rows, count, tl.num_programs(0) * rows):
        spans = first + tl.arange(0, rows).to(tl.int64)[:, None]
        pooled, is_whole = _pooled(x, members, bags, spans, count, column, width, maximum), spans < whole
        tl.store(partials + (spans - whole) * width + column, pooled, (spans >= whole) & (spans < count) & inside)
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
