"""Every op as loops over NumPy arrays, sharing no code with torchops.

Arguments are well formed. Only the values of indices and the sizes of dims can be wrong, and raise
the exception that torchops must raise.
"""

import numpy as np


def _position(i, size, policy):
    """Where index ``i`` lands, or None if it is to be filled or dropped."""
    i = int(i)
    if 0 <= i < size:
        return i
    if policy in ("fill", "drop"):
        return None
    if policy == "raise" or size == 0:
        raise IndexError
    if policy in ("reflect", "symmetric"):
        return np.pad(np.arange(size), abs(i), policy)[i + abs(i)]
    return i % size if policy == "wrap" else min(max(i, 0), size - 1)


def _broadcast(at, shape):
    return tuple(0 if size == 1 else i for i, size in zip(at, shape, strict=False))


def _places(x, coordinates, dim, b, policy, ignored=None):
    """The shape of a gather, and each (place in the result, place in x or None)."""
    depth = coordinates.shape[-1]
    batch = np.broadcast_shapes(x.shape[:b], coordinates.shape[:b])
    picks = coordinates.shape[b:-1]
    pairs = []
    for row in np.ndindex(batch):
        for pick in np.ndindex(picks):
            given = coordinates[_broadcast(row, coordinates.shape) + pick]
            at = tuple(
                None if i == ignored else _position(i, x.shape[dim + k], policy)
                for k, i in enumerate(given)
            )
            for outer in np.ndindex(x.shape[b:dim]):
                source = None if None in at else _broadcast(row, x.shape) + outer + at
                pairs.append((row + outer + pick, source))
    return batch + x.shape[b:dim] + picks + x.shape[dim + depth :], pairs


def _read(x, coordinates, dim, b, policy, fill_value, ignored=None):
    shape, pairs = _places(x, coordinates, dim, b, policy, ignored)
    result = np.empty(shape, x.dtype)
    for target, source in pairs:
        result[target] = fill_value if source is None else x[source]
    return result


def _dims_of(x, indices, dim, batch_dims):
    b = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return b if dim is None else dim % x.ndim, b


def batch_gathering(
    x, indices, dim=None, batch_dims=1, *, out_of_range="raise", fill_value=0, ignore_index=None
):
    dim, b = _dims_of(x, indices, dim, batch_dims)
    return _read(x, indices[..., None], dim, b, out_of_range, fill_value, ignore_index)


def gathering(x, indices, dim=0, **options):
    return batch_gathering(x, indices, dim, 0, **options)


def batch_gathering_nd(x, indices, batch_dims=1, *, out_of_range="raise", fill_value=0):
    return _read(x, indices, batch_dims, batch_dims, out_of_range, fill_value)


def gathering_where(x, mask, dim=0):
    kept = [at for at in np.ndindex(mask.shape) if mask[at]]
    return _read(x, np.array(kept, int).reshape(len(kept), mask.ndim), dim % x.ndim, 0, "raise", 0)


def batch_scattering(
    x,
    indices,
    updates,
    dim=None,
    batch_dims=1,
    *,
    reduce=None,
    out_of_range="raise",
    ignore_index=None,
):
    dim, b = _dims_of(x, indices, dim, batch_dims)
    shape, pairs = _places(x, indices[..., None], dim, b, out_of_range, ignore_index)
    combine = {None: lambda old, new: new, "sum": np.add, "amax": np.maximum, "amin": np.minimum}
    result, updates = x.copy(), np.broadcast_to(updates, shape)
    for source, target in pairs:
        if target is not None:
            result[target] = combine[reduce](result[target], updates[source])
    return result


def _sorted_dims(dim, rank):
    return sorted(int(d) % rank for d in np.atleast_1d(dim))


def _aligned(mask, shape, dims):
    """``mask`` in the full shape of the input."""
    batch = [d for d in range(len(shape)) if d not in dims][:1]
    own = range(mask.ndim) if mask.ndim > dims[-1] else sorted(batch + dims)
    own = dims if len(own) > mask.ndim else own  # as in batch norm
    full = np.empty(shape, mask.dtype)
    for at in np.ndindex(shape):
        full[at] = mask[_broadcast([at[d] for d in own], mask.shape)]
    return full


def _mask_of(lengths, shape, dims):
    batch = [d for d in range(len(shape)) if d not in dims][:1]
    if lengths.ndim == 1 and len(dims) == 2:  # as in batch norm
        batch, dims = dims[:1], dims[1:]
    lengths = lengths.reshape(len(lengths), len(dims))
    if (lengths < 0).any() or (lengths > [shape[d] for d in dims]).any():
        raise ValueError
    full = np.empty(shape, bool)
    for at in np.ndindex(shape):
        ends = lengths[at[batch[0]] if len(lengths) > 1 else 0]
        full[at] = all(at[d] < end for d, end in zip(dims, ends, strict=True))
    return full


class Segments:
    """For each row of the batch, each segment's positions."""

    def __init__(self, batch, count, size, members):
        self.batch, self.count, self.size = batch, count, size
        self.members = {row: members(row) for row in np.ndindex(batch)}
        lengths = [[len(each) for each in row] for row in self.members.values()]
        self.lengths = np.array(lengths, int).reshape(*batch, count)

    @staticmethod
    def from_ids(ids, count=None):
        count = ids.max(initial=-1) + 1 if count is None else count
        if ((ids < -1) | (ids >= count)).any():
            raise IndexError
        size = ids.shape[-1]

        def members(row):
            return [[n for n in range(size) if ids[row][n] == s] for s in range(count)]

        made = Segments(ids.shape[:-1], count, size, members)
        made.ids = ids
        return made

    @staticmethod
    def from_position_ids(position_ids, count=None, *, mask=None):
        ids = np.full(position_ids.shape, -1)
        for row in np.ndindex(ids.shape[:-1]):
            current, before = -1, None
            for n, position in enumerate(position_ids[row]):
                if mask is None or mask[row][n]:
                    if position == before and position != 0:
                        raise ValueError("a position id repeats")
                    current += before is None or position != before + 1
                    ids[row][n], before = current, position
        return Segments.from_ids(ids, count)

    def broadcast(self, values, dim=None, fill_value=0):
        values, (dim,), _ = _grouped(values, dim, self, None)
        shape = [self.size if d == dim else n for d, n in enumerate(values.shape)]
        result = np.full(shape, fill_value, values.dtype)
        for row, places, _ in _groups(result, None, [dim], None, self)[1]:
            result[places] = values[row]
        return result

    @staticmethod
    def from_spans(starts, ends, size):
        def members(row):
            return [list(range(a, b)) for a, b in zip(starts[row], ends[row], strict=True)]

        return Segments(starts.shape[:-1], starts.shape[-1], size, members)

    @staticmethod
    def from_offsets(offsets, size=None):
        size = offsets.max(initial=0) if size is None else size
        return Segments.from_spans(offsets[..., :-1], offsets[..., 1:], size)

    @staticmethod
    def from_lengths(lengths, size=None):
        return Segments.from_offsets(np.insert(lengths.cumsum(-1), 0, 0, -1), size)


def _groups(x, mask, dims, lengths, segments):
    """The shape of a pool's result, and each (place there, kept places in x, positions)."""
    keep = np.ones(x.shape, bool) if mask is None else _aligned(mask, x.shape, dims) != 0
    if lengths is not None:
        keep = _mask_of(lengths, x.shape, dims)
    count = 1 if segments is None else segments.count
    shape, groups = [count if d in dims else n for d, n in enumerate(x.shape)], []
    for row in np.ndindex(*shape):
        every = list(enumerate(np.ndindex(*[x.shape[d] for d in dims])))
        if segments is not None:
            every = [
                every[n] for n in segments.members[_broadcast(row, segments.batch)][row[dims[0]]]
            ]
        places = {
            n: tuple(at[dims.index(d)] if d in dims else i for d, i in enumerate(row))
            for n, at in every
        }
        places = {n: place for n, place in places.items() if keep[place]}
        groups.append(
            (row, tuple(np.array(list(places.values()), int).reshape(-1, x.ndim).T), list(places))
        )
    return shape, groups


def _grouped(x, dim, segments, default):
    if segments is None:
        return x, default if dim is None else _sorted_dims(dim, x.ndim), None
    segments = segments if isinstance(segments, Segments) else Segments.from_ids(segments)
    b = len(segments.batch)
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape[:b], segments.batch) + x.shape[b:])
    return x, [b] if dim is None else _sorted_dims(dim, x.ndim), segments


def _pool(statistic, result_dtype=lambda x: x.dtype, end=None):
    def pool(
        x,
        mask=None,
        *,
        dim=None,
        lengths=None,
        segments=None,
        weights=None,
        indices=None,
        batch_dims=0,
        keepdim=False,
        empty=0,
        dtype=None,
        return_indices=False,
        **more,
    ):
        bad = np.zeros(x.shape, bool)
        if indices is not None:
            options = {"batch_dims": batch_dims, "out_of_range": "fill"}
            bad = batch_gathering(np.zeros(x.shape, bool), indices, **options, fill_value=True)
            x = batch_gathering(x, indices, **options)
        x, dims, segments = _grouped(x, dim, segments, list(range(1, x.ndim - 1)))
        x = x if dtype is None else x.astype(np.result_type(x, float))
        if (
            segments is None
            and not x.size
            and all(n for d, n in enumerate(x.shape) if d not in dims)
        ):
            raise ValueError
        shape, groups = _groups(x, mask, dims, lengths, segments)
        result, winners = np.empty(shape, result_dtype(x)), np.full(shape, -1)
        scale = np.ones(x.shape, int) if weights is None else _aligned(weights, x.shape, dims)
        if any(np.broadcast_to(bad, x.shape)[places].any() for _, places, _ in groups):
            raise IndexError
        for row, places, positions in groups:
            with np.errstate(all="ignore"):
                answer = statistic(x[places], scale[places], **more) if positions else None
            if answer is None and empty == "raise":
                raise ValueError
            result[row] = empty if answer is None else answer
            if return_indices and positions:
                pairs = zip(positions, x[places], strict=True)
                best = (n for n, v in pairs if v == answer or v != v)
                winners[row] = next(best) if end is None else positions[end]
        if not keepdim and segments is None:
            result, winners = result.squeeze(tuple(dims)), winners.squeeze(tuple(dims))
        return (result, winners) if return_indices else result

    return pool


def masked_log_softmax(
    x, mask=None, *, dim=None, lengths=None, segments=None, dtype=None, fill_value=-np.inf
):
    x, dims, segments = _grouped(x, dim, segments, [x.ndim - 1])
    result = np.full(x.shape, fill_value, float)
    for _, places, _ in _groups(x, mask, dims, lengths, segments)[1]:
        if (x[places] != -np.inf).any():
            with np.errstate(all="ignore"):
                result[places] = x[places] - np.logaddexp.reduce(x[places])
    return result


def masked_softmax(x, mask=None, **options):
    return np.exp(masked_log_softmax(x, mask, **options))


def gathering_log_softmax(
    logits,
    labels,
    mask=None,
    *,
    ignore_index=None,
    temperature=1.0,
    dtype=None,
    return_entropy=False,
    return_logsumexp=False,
    return_argmax=False,
):
    result, entropy = np.zeros(labels.shape), np.zeros(logits.shape[:-1])
    logsumexp, argmax = np.zeros(entropy.shape), np.full(entropy.shape, -1)
    for at in np.ndindex(labels.shape):
        row = at[: logits.ndim - 1]
        if (mask is None or mask[row]) and labels[at] != ignore_index:
            label, scores = (
                _position(labels[at], logits.shape[-1], "raise"),
                logits[row] / np.broadcast_to(temperature, entropy.shape)[row],
            )
            result[at], entropy[row] = masked_log_softmax(scores)[label], masked_entropy(scores)
            logsumexp[row], argmax[row] = np.logaddexp.reduce(scores), scores.argmax()
    extras = [entropy] * return_entropy + [logsumexp] * return_logsumexp + [argmax] * return_argmax
    return (result, *extras) if extras else result


def linear_gathering_log_softmax(hidden, weight, *others, bias=None, softcap=None, **options):
    logits = hidden @ weight.T + (0 if bias is None else bias)
    logits = logits if softcap is None else softcap * np.tanh(logits / softcap)
    return gathering_log_softmax(logits, *others, **options)


def _along_groups(function, x, mask, dims, lengths, segments, result, *others, initial=None):
    """``function`` takes a group's kept values, those of ``others``, and any ``initial``."""
    shape, groups = _groups(x, mask, dims, lengths, segments)
    if np.ndim(initial) == x.ndim - 1 > 0:
        initial = np.expand_dims(initial, dims[0])
    for row, places, positions in groups:
        own = [] if initial is None else [np.broadcast_to(initial, shape)[row]]
        if positions:
            with np.errstate(all="ignore"):
                result[places] = function(*[each[places] for each in (x, *others)], *own)
    return result


def masked_standardize(
    x,
    mask=None,
    *,
    dim=None,
    lengths=None,
    segments=None,
    correction=0,
    eps=1e-5,
    std_eps=0.0,
    dtype=None,
):
    def standardized(values):
        if len(values) <= correction or (values == values[0]).all():
            return 0
        return (values - values.mean()) / (np.sqrt(values.var(ddof=correction) + eps) + std_eps)

    x, dims, segments = _grouped(x, dim, segments, list(range(1, x.ndim - 1)))
    return _along_groups(standardized, x, mask, dims, lengths, segments, np.zeros(x.shape))


def MaskedBatchNorm(x, mask, weight, bias, *, channel_dim=1, running=None, lengths=None):
    rows = np.moveaxis(x, channel_dim, -1)
    keep = np.ones(rows.shape[:-1], bool) if mask is None else mask.astype(bool)
    if lengths is not None:
        keep = np.arange(rows.shape[1]) < lengths[:, None]
    result = np.zeros(rows.shape)
    for channel in range(rows.shape[-1] if keep.any() else 0):
        values = rows[..., channel][keep]
        mean, variance = running or (values.mean(), values.var())
        normal = (values - mean) / np.sqrt(variance + 1e-5)
        result[..., channel][keep] = normal * weight[channel] + bias[channel]
    return np.moveaxis(result, -1, channel_dim)


def masked_cumsum(
    x,
    mask=None,
    *,
    dim=None,
    lengths=None,
    segments=None,
    discount=1,
    reverse=False,
    initial=0,
    exclusive=False,
    dtype=None,
):
    def sums(values, factors, before):
        step, result = -1 if reverse else 1, [before]
        for value, factor in zip(values[::step], factors[::step], strict=True):
            carried = result[-1] if factor else 0
            result.append(value + (carried if factor == 1 else factor * carried))
        return (result[:-1] if exclusive else result[1:])[::step]

    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    x = x.astype(np.result_type(x, np.int64 if dtype is None else float))
    each = _aligned(discount, x.shape, dims) if np.ndim(discount) else np.full(x.shape, discount)
    selection = mask, dims, lengths, segments
    return _along_groups(sums, x, *selection, np.zeros_like(x), each, initial=initial)


def masked_cumprod(
    x, mask=None, *, dim=None, lengths=None, segments=None, reverse=False, exclusive=False, **_
):
    def products(values):
        step, result = -1 if reverse else 1, [1]
        for value in values[::step]:
            result.append(value * result[-1])
        return (result[:-1] if exclusive else result[1:])[::step]

    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    x = x.astype(np.result_type(x, np.int64))
    return _along_groups(products, x, mask, dims, lengths, segments, np.zeros_like(x))


def masked_shift(
    x, mask=None, *, by, dim=None, lengths=None, segments=None, fill_value=0, initial=None
):
    def moved(values, before=fill_value):
        count = len(values)
        return [values[n - by] if 0 <= n - by < count else before for n in range(count)]

    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    result = np.full_like(x, fill_value)
    return _along_groups(moved, x, mask, dims, lengths, segments, result, initial=initial)


def masked_flip(x, mask=None, *, dim=None, lengths=None, segments=None, fill_value=0):
    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    result = np.full_like(x, fill_value)
    return _along_groups(lambda values: values[::-1], x, mask, dims, lengths, segments, result)


def masked_sort(
    x, mask=None, *, dim=None, lengths=None, segments=None, descending=False, fill_value=0
):
    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    values, indices = np.full_like(x, fill_value), np.full(x.shape, -1)
    for _, places, positions in _groups(x, mask, dims, lengths, segments)[1]:
        keys = [(v != v, 0 if v != v else v) for v in x[places].tolist()]
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)  # it is stable
        values[places], indices[places] = x[places][order], [positions[n] for n in order]
    return values, indices


def forward_fill(x, mask, *, dim=None, segments=None, reverse=False, fill_value=0):
    def filled(values, kept):
        step, result = -1 if reverse else 1, [fill_value]
        for value, keep in zip(values[::step], kept[::step], strict=True):
            result.append(value if keep else result[-1])
        return result[1:][::step]

    x, dims, segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    result, kept = np.full_like(x, fill_value), _aligned(mask, x.shape, dims)
    return _along_groups(filled, x, None, dims, None, segments, result, kept)


def masked_topk(
    x, mask=None, *, k, dim=None, lengths=None, segments=None, largest=True, empty=None
):
    empty = (-np.inf if largest else np.inf) if empty is None else empty
    x, (dim,), segments = _grouped(x, dim, segments, [min(x.ndim - 1, 1)])
    shape, groups = _groups(x, mask, [dim], lengths, segments)
    values, indices = np.full([*shape, k], empty, x.dtype), np.full([*shape, k], -1)
    for row, places, positions in groups:
        merits = [(v == v, 0 if v != v else -v if largest else v) for v in x[places].tolist()]
        for rank, (_, position, value) in enumerate(
            sorted(zip(merits, positions, x[places], strict=True))[:k]
        ):
            values[row][rank], indices[row][rank] = value, position
    results = [np.moveaxis(each, -1, dim + 1) for each in (values, indices)]
    return tuple(each.squeeze(dim) if segments is None else each for each in results)


def repad(batch, mask, *, side="right", size=None, fill_value=0):
    size = batch.shape[1] if size is None else size
    return pad_packed(*pack_padded(batch, mask), size=size, side=side, fill_value=fill_value)


def pack_padded(batch, mask=None, *, lengths=None, segments=None):
    if segments is not None:
        values = np.zeros((*segments.batch, segments.size, *batch.shape[mask.ndim :]), batch.dtype)
        for row, members in segments.members.items():
            for s, each in enumerate(members):
                kept = batch[row][s][mask[row][s] != 0]
                values[row][each[: len(kept)]] = kept
        return values, segments
    keep = np.ones(batch.shape[:2], bool) if mask is None else mask != 0
    keep = keep if lengths is None else sequence_mask(lengths, batch.shape[1])
    return batch[keep], Segments.from_lengths(keep.sum(1))


def pad_packed(
    values, segments=None, *, mask=None, size=None, side="right", fill_value=0, truncate=False
):
    if mask is not None:
        batch = np.full(mask.shape + values.shape[1:], fill_value, values.dtype)
        batch[mask != 0] = values
        return batch, mask != 0
    values, (dim,), segments = _grouped(values, None, segments, None)
    most = size if truncate else None
    lengths = segments.lengths if most is None else np.minimum(segments.lengths, most)
    mask = sequence_mask(lengths, size, side=side)
    batch = np.full(mask.shape + values.shape[dim + 1 :], fill_value, values.dtype)
    for row, members in segments.members.items():
        for s, each in enumerate(members):
            batch[row][s][mask[row][s]] = values[row][each[:most]]
    return batch, mask


def _mean(values, w):
    return sum(w * values) / sum(w) if sum(w) != 0 else None


def _variance(values, w, correction=0):
    if sum(w) == 0 or sum(w) - correction <= 0:
        return None
    return sum(w * abs(values - _mean(values, w)) ** 2) / (sum(w) - correction)


def _deviation(values, w, correction=0):
    variance = _variance(values, w, correction)
    return None if variance is None else np.sqrt(variance)


global_avg_pool = _pool(_mean)
global_sum_pool = _pool(
    lambda values, w: sum(w * values), lambda x: x.dtype if x.dtype.kind in "fc" else np.int64
)
global_max_pool = _pool(lambda values, w: values.max())
global_min_pool = _pool(lambda values, w: values.min())
global_var_pool = _pool(_variance, lambda x: x.real.dtype)
global_std_pool = _pool(_deviation, lambda x: x.real.dtype)
global_first_pool = _pool(lambda values, w: values[0], end=0)
global_last_pool = _pool(lambda values, w: values[-1], end=-1)


def global_logsumexp_pool(x, mask=None, *, empty=-np.inf, **options):
    return _pool(lambda values, w: np.logaddexp.reduce(values))(x, mask, empty=empty, **options)


def global_prod_pool(x, mask=None, *, empty=1, **options):
    wide = x if x.dtype.kind in "fc" else x.astype(np.int64)
    return _pool(lambda values, w: np.prod(values))(wide, mask, empty=empty, **options)


def global_quantile_pool(x, mask=None, *, q=0.5, interpolation="linear", **options):
    if np.ndim(q):
        each = [
            global_quantile_pool(x, mask, q=s, interpolation=interpolation, **options) for s in q
        ]
        return np.stack(each)

    def quantile(values, w):
        return np.quantile(values * 1, q, method=interpolation)

    return _pool(quantile)(x, mask, **options)


def _entropy(values, w):
    log_p = values[values != -np.inf] - np.logaddexp.reduce(values)
    return -sum(np.exp(log_p) * log_p)


def masked_entropy(x, mask=None, *, dim=None, segments=None, **options):
    dim = -1 if dim is None and segments is None else dim
    return _pool(_entropy)(x, mask, dim=dim, segments=segments, **options)


def sequence_mask(lengths, size=None, *, side="right"):
    size = lengths.max(initial=0) if size is None else size
    result = np.zeros((*lengths.shape, size), bool)
    for at in np.ndindex(lengths.shape):
        if not 0 <= lengths[at] <= size:
            raise ValueError
        result[at][: lengths[at]] = True
    return result if side == "right" else result[..., ::-1]


def copy_contiguous_slices(dst, src, *, dst_offset=0, src_offset=0, count=None):
    count = len(src) - src_offset if count is None else count
    if min(dst_offset, src_offset, count) < 0:
        raise IndexError
    if dst_offset + count > len(dst) or src_offset + count > len(src):
        raise IndexError
    result = dst.copy()
    for i in range(count):
        result[dst_offset + i] = src[src_offset + i]
    return result


def copy_slice_to_element(batch, index):
    return np.array(batch[_position(index, len(batch), "raise")])


def copy_element_to_larger_slice(batch, element, index):
    result, row = batch.copy(), _position(index, len(batch), "raise")
    for at in np.ndindex(element.shape):
        result[(row, *at)] = element[at]
    return result


def _window_places(x, starts, sizes, dims, policy):
    """Each (index into the window, index into x or None), without the dims that are not cut."""
    starts = np.reshape(starts, (starts.size // len(dims), len(dims)))
    for b in range(len(x)):
        for steps in np.ndindex(*sizes):
            inner, outer = [b] + [slice(None)] * (x.ndim - 1), [b] + [slice(None)] * (x.ndim - 1)
            for start, step, d in zip(
                starts[b if len(starts) > 1 else 0], steps, dims, strict=True
            ):
                inner[d], outer[d] = step, _position(int(start) + step, x.shape[d], policy)
            yield tuple(inner), None if None in outer else tuple(outer)


def batch_slice(x, starts, size, dim=1, *, out_of_range="raise", fill_value=0, lengths=None):
    options = {"out_of_range": out_of_range, "fill_value": fill_value}
    if np.ndim(starts) == 3:
        each = [
            batch_slice(x, s, size, dim, lengths=lengths, **options) for s in starts.swapaxes(0, 1)
        ]
        return np.stack(each, 1)
    if lengths is not None and len(x):
        dims, rows = np.atleast_1d(dim), []
        starts, lengths = (
            np.broadcast_to(t.reshape(-1, len(dims)), (len(x), len(dims)))
            for t in (starts, lengths)
        )
        if (lengths < 0).any() or (lengths > [x.shape[d] for d in dims]).any():
            raise ValueError
        for b in range(len(x)):
            row = x[b : b + 1]
            for d, length in zip(dims, lengths[b], strict=True):
                row = row.take(range(length), d)
            rows.append(batch_slice(row, starts[b], size, dim, **options))
        return np.concatenate(rows)
    dims, sizes, shape = np.atleast_1d(dim), np.atleast_1d(size), np.array(x.shape)
    shape[dims] = sizes
    result = np.empty(shape, x.dtype)
    for target, source in _window_places(x, starts, sizes, dims, out_of_range):
        result[target] = fill_value if source is None else x[source]
    return result


def _ragged_update(x, starts, updates, dim, policy, lengths):
    result = x.copy()
    starts, lengths = (np.broadcast_to(each.ravel(), len(x)) for each in (starts, lengths))
    if ((lengths < 0) | (lengths > updates.shape[dim])).any():
        raise ValueError
    for b, length in enumerate(lengths):
        own = updates[b : b + 1].take(range(length), dim)
        result[b] = batch_slice_update(x[b : b + 1], starts[b], own, dim, out_of_range=policy)[0]
    return result


def batch_slice_update(x, starts, updates, dim=1, *, out_of_range="raise", lengths=None):
    if lengths is not None:
        return _ragged_update(x, starts, updates, dim, out_of_range, lengths)
    dims = np.atleast_1d(dim)
    sizes = [updates.shape[d] for d in dims]
    too_long = any(updates.shape[d] > x.shape[d] for d in dims)
    if out_of_range == "wrap" and too_long and len(x) and all(sizes):
        raise ValueError
    result = x.copy()
    for source, target in _window_places(x, starts, sizes, dims, out_of_range):
        if target is not None:
            result[target] = updates[source]
    return result


copy_element_to_slice = copy_element_to_slice_ = copy_element_to_larger_slice
copy_element_to_larger_slice_ = copy_element_to_larger_slice
copy_contiguous_slices_ = copy_contiguous_slices
batch_slice_update_ = batch_slice_update
batch_scattering_ = batch_scattering


def stack_padded(elements, dim=0, *, size=None, multiple_of=1, side="right", fill_value=0):
    rank = elements[0].ndim
    shape = np.max([e.shape for e in elements], 0)
    dims = np.atleast_1d(dim)
    if size is not None:
        if (shape[dims] > size).any():
            raise ValueError
        shape[dims] = size
    for d in dims:
        while shape[d] % multiple_of:
            shape[d] += 1
    dims = _sorted_dims(dim, rank)
    batch = np.full((len(elements), *shape), fill_value, elements[0].dtype)
    mask = np.zeros((len(elements), *shape[dims]), bool)
    for b, element in enumerate(elements):
        corner = [
            slice(total - n, None) if side == "left" else slice(n)
            for n, total in zip(element.shape, shape, strict=True)
        ]
        batch[(b, *corner)] = element
        mask[(b, *[corner[d] for d in dims])] = True
    return batch, mask


def unstack_padded(batch, mask, dim=0):
    elements = []
    for row, keep in zip(batch, mask, strict=True):
        kept = np.argwhere(keep)
        for column, d in enumerate(_sorted_dims(dim, row.ndim)):
            row = row.take(sorted(set(kept[:, column].tolist())), d)
        elements.append(row)
    return elements
