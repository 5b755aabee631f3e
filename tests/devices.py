"""One case list runs on every back end: a Device moves NumPy data to where the library runs."""

import math
import mmap
from dataclasses import dataclass

import numpy as np

import gatefuse
from gatefuse import _arrays

POISON = 0xFF  # a NaN in every float type


class NumPyDevice:
    api = gatefuse

    def upload(self, raw):
        return raw.copy()

    def untouched(self, size):
        """Bytes that cost no time or host memory until they are used."""
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)

    def download(self, array):
        return np.array(array)

    def view(self, raw, dtype, shape, strides, offset):
        bytes_each = dtype.itemsize
        return np.ndarray(shape, dtype, raw, offset * bytes_each, [s * bytes_each for s in strides])

    def dtype(self, dtype):
        return dtype

    def put(self, array):
        return None if array is None else Placed(self, np.asarray(array)).tensor

    def numpy_dtype(self, dtype):
        return dtype

    def call(self, function, *arrays, **options):
        """Calls the API with NumPy arrays in and out."""
        result = getattr(self.api, function)(*map(self.put, arrays), **options)
        if isinstance(result, tuple):
            return tuple(map(self.download, result))
        return self.download(result)


class TorchDevice(NumPyDevice):
    def __init__(self, device):
        import torch

        import gatefuse.torch

        self.torch, self.api, self.device = torch, gatefuse.torch, device

    def upload(self, raw):
        return self.torch.from_numpy(raw).to(self.device, copy=True)

    def untouched(self, size):
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def download(self, tensor):
        dtype = self.numpy_dtype(tensor.dtype)
        bits = getattr(self.torch, f"int{8 * dtype.itemsize}")
        return tensor.detach().view(bits).cpu().numpy().view(dtype).copy()

    def view(self, raw, dtype, shape, strides, offset):
        return raw.view(self.dtype(dtype)).as_strided(shape, strides, offset)

    def dtype(self, dtype):
        return getattr(self.torch, dtype.name)

    def numpy_dtype(self, dtype):
        return np.dtype(str(dtype).removeprefix("torch."))


class EmulatedCuda(_arrays.NumPy):
    """Labels host memory as CUDA's, for a library whose CUDA back end was built for the host."""

    def describe(self, *arguments):
        return *super().describe(*arguments)[:4], 0


@dataclass(frozen=True)
class Arrangement:
    """Where a tensor's elements lie in its buffer."""

    offset: int = 0  # elements before the first
    step: int = 1  # between neighbours on the fastest axis
    padding: int = 0  # after each run of each axis
    order: tuple | None = None  # axes from slowest to fastest

    def strides(self, shape):
        strides, stride = [0] * len(shape), self.step
        for axis in reversed(self.order or range(len(shape))):
            strides[axis] = stride
            stride = stride * max(shape[axis], 1) + self.padding
        return strides


DENSE = Arrangement()


class Placed:
    """An array in a poisoned buffer on a device.

    An input's buffer ends with its last element, so that sanitizers see a read past it. An output
    has guard bytes on both sides.
    """

    def __init__(self, device, array, arrangement=DENSE, guard=0):
        shape, strides = array.shape, arrangement.strides(array.shape)
        span = 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        offset = guard + arrangement.offset
        size = offset + (span if math.prod(shape) else 1) + guard
        self._device, self._geometry = device, (array.dtype, shape, strides, offset)
        self._before = np.full(size * array.dtype.itemsize, POISON, np.uint8)
        self._host_view(self._before)[...] = array
        self._raw = device.upload(self._before)
        self.tensor = device.view(self._raw, *self._geometry)

    @classmethod
    def output(cls, device, shape, dtype, arrangement=DENSE):
        poison = np.full(np.dtype(dtype).itemsize, POISON, np.uint8).view(dtype)[0]
        return cls(device, np.full(shape, poison, dtype), arrangement, guard=256)

    def _host_view(self, raw):
        return NumPyDevice().view(raw, *self._geometry)

    def read(self):
        """The array, after checking that no byte around its elements has changed."""
        raw = self._device.download(self._raw)
        array = self._host_view(raw).copy()
        self._host_view(raw)[...] = self._host_view(self._before)
        assert np.array_equal(raw, self._before), "bytes outside the tensor were written"
        return array

    def assert_unchanged(self):
        assert np.array_equal(self._device.download(self._raw), self._before)
