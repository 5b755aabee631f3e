"""Holds a Quantized against the independent quantizer: every byte, scale and piece of padding."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

import quant_oracle
from accuracy import assert_same_bits
from devices import POISON


@dataclass(frozen=True)
class Experts:
    """Which rows are live: by counts, by offsets, or all of them."""

    counts: tuple | None = None
    offsets: tuple | None = None

    def options(self, device):
        given = {"row_counts": self.counts, "row_offsets": self.offsets}
        return {key: device.put(np.int32(value)) for key, value in given.items() if value}

    def ranges(self, rows):
        """Each expert's live rows, with bad counts and offsets clamped as the docs say."""
        if self.counts:
            capacity = rows // len(self.counts)
            sizes = np.clip(self.counts, 0, capacity)
            return [range(e * capacity, e * capacity + n) for e, n in enumerate(sizes)]
        ends = np.maximum.accumulate(np.clip(self.offsets or (0, rows), 0, rows))
        return [range(*ends[e : e + 2]) for e in range(len(ends) - 1)]

    def live(self, shape):
        mask = np.zeros(math.prod(shape[:-1]), bool)
        for rows in self.ranges(len(mask)):
            mask[rows] = True
        return mask.reshape(shape[:-1])


ALL_ROWS = Experts()


def as_matrix(array):
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _assert_bytes(device, q, wanted, written):
    got = as_matrix(device.download(q.data).view(np.uint8))
    if q.quant.dtype in ("e4m3", "e5m2"):  # a NaN has either sign
        got = np.where(written & (wanted == 0x7F), got & 0x7F, got)
    np.testing.assert_array_equal(got, np.where(written, wanted, POISON))


def _assert_scales(device, q, grids, ranges, axis):
    if q.quant.scale_layout == "grouped_swizzled":
        wanted = quant_oracle.lay_out_grouped(*grids, ranges, axis)
        np.testing.assert_array_equal(device.download(q.scale).view(np.uint8), wanted, strict=True)
        return
    wanted = np.stack([quant_oracle.lay_out(grid, q.quant.scale_layout) for grid in grids])
    stored = device.download(q._scale)
    assert stored.size == wanted.size
    assert_same_bits(stored.reshape(wanted.shape), wanted)


def _check_rowwise(device, q, y, experts, whole):
    quant, live = q.quant, experts.live(y.shape)
    # Dead rows count as zeros in a square block, and get no scale of their own.
    parts = np.split(as_matrix(np.where(live[..., None], y, 0)), len(experts.counts or [0]))
    references = [quant_oracle.quantize(part, quant, whole) for part in parts]
    codes = np.concatenate([quant_oracle.pack_codes(r.codes, quant) for r in references])
    assert q.data.shape == (*y.shape[:-1], codes.shape[1])
    _assert_bytes(device, q, codes, live.reshape(-1, 1))
    if quant.recipe != "tensor":
        step = (quant.block or (1,))[0]
        masks = [mask[::step, None] for mask in np.split(live.ravel(), len(parts))]
        # A grid with padding is cleared whole. In any other, dead rows' scales are left alone.
        first = references[0].scales
        laid_out = quant_oracle.lay_out(first, quant.scale_layout)
        bytes_each = 1 if quant.scale_layout == "packed_ue8m0" else first.itemsize
        padded = laid_out.nbytes > first.size * bytes_each
        dead = np.full(first.itemsize, 0 if padded else POISON, np.uint8).view(first.dtype)
        grids = [np.where(m, r.scales, dead) for m, r in zip(masks, references, strict=True)]
        _assert_scales(device, q, grids, experts.ranges(live.size), 0)
    values = np.concatenate([r.values for r in references]).reshape(y.shape)
    assert_same_bits(device.download(q.dequantize()), np.where(live[..., None], values, 0))


def _check_columnwise(device, q, y, experts, whole):
    quant, matrix = q.quant, as_matrix(y)
    rows, width = matrix.shape
    ranges = experts.ranges(rows)
    length = rows // len(ranges) if experts.counts else rows
    starts = [0] * len(ranges)
    if experts.offsets:
        length = (rows // 128 + len(ranges)) * 128
        starts = np.cumsum([0] + [-(-len(each) // 128) * 128 for each in ranges]).tolist()
        assert device.download(q.offsets).tolist() == starts

    own_grids = bool(experts.counts) or quant.recipe == "token"
    blank = quant_oracle.quantize(np.zeros((width, length)), quant, whole).scales
    grids = [np.zeros_like(blank) for _ in (ranges if own_grids else [0])]
    codes = np.zeros((len(experts.counts or [0]), width, length), np.uint8)
    written = np.zeros(codes.shape, bool)
    values = np.zeros(matrix.shape, np.float32)
    group = {"mx": 32, "nvfp4": 16}.get(quant.recipe, (quant.block or (1, 2**40))[1])
    for expert, (each, start) in enumerate(zip(ranges, starts, strict=False)):
        # An expert's rows are written with zeros up to a whole tile.
        size = min(-(-len(each) // 128) * 128, length - start)
        part = np.pad(matrix[each].astype(np.float32), ((0, size - len(each)), (0, 0))).T
        reference = quant_oracle.quantize(part, quant, whole)
        where = expert if experts.counts else 0, slice(None), slice(start, start + size)
        codes[where], written[where] = reference.codes, True
        values[each] = reference.values.T[: len(each)]
        if blank is not None:
            first = start // group
            grids[expert * own_grids][:, first : first + reference.scales.shape[1]] = (
                reference.scales
            )

    packed = quant_oracle.pack_codes(as_matrix(codes), quant)
    assert q.data.shape == (*codes.shape[not experts.counts : -1], packed.shape[1])
    _assert_bytes(device, q, packed, as_matrix(written)[:, :: 2 if quant.dtype == "e2m1" else 1])
    if blank is not None:
        groups = [range(a // group, b // group) for a, b in itertools.pairwise(starts)]
        _assert_scales(device, q, grids, groups, 1)
    assert_same_bits(device.download(q.dequantize()), values.reshape(y.shape))


def assert_quantized(device, q, y, experts=ALL_ROWS):
    """`q` must be `y` quantized, into buffers that were poisoned."""
    quant, whole = q.quant, None
    assert q.shape == y.shape
    if quant.recipe in ("tensor", "nvfp4"):
        whole = quant_oracle.global_scale(y[experts.live(y.shape)], quant)
        found = q.scale if quant.recipe == "tensor" else q.global_scale
        assert_same_bits(device.download(found), np.asarray(whole))
    assert (q.data is not None, q.columnwise is not None) == (quant.rowwise, quant.columnwise)
    if quant.rowwise:
        _check_rowwise(device, q, y, experts, whole)
    if quant.columnwise:
        _check_columnwise(device, q.columnwise, y, experts, whole)
