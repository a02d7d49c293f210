"""A second device with no hardware, named `cpu:1`, which is as strict as CUDA and has as little memory as one likes.

Its tensors are ordinary ones whose storage is on a list. It raises where CUDA would: when an operation mixes them with
the host's, when one is turned into a NumPy array, when a generator of one side draws for the other, and when they take
more than its capacity. It does not see into backward passes, which torch runs outside any function mode.
"""

import gc
import sys
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from calib_lightning.base import free_memory
from calib_lightning.tasks.serving import Hardware

DEVICE = torch.device("cpu", 1)
# They take tensors from both sides, and what they return is where the first is.
_CROSSING = {
    "__deepcopy__",
    "copy_",
    "_foreach_copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
}


class _Storages:
    """Those on the device. The list outlives a test, as do the tensors in the package's caches."""

    def __init__(self):
        self._known, self.bytes = set(), 0

    def holds(self, tensor):
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return is_plain and id(tensor.untyped_storage()) in self._known

    def add(self, tensor):
        if tensor.layout == torch.strided and id(storage := tensor.untyped_storage()) not in self._known:
            self._known.add(id(storage))
            self.bytes += storage.nbytes()
            weakref.finalize(storage, self._remove, id(storage), storage.nbytes())

    def _remove(self, key, size):
        self._known.remove(key)
        self.bytes -= size


_storages = _Storages()


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Generator(torch.Generator):
    """torch's own forgets the index of a CPU."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class SecondDevice(TorchFunctionMode):
    """`capacity` is in bytes. `claims` is the free memory that it reports, if that is to be a lie."""

    def __init__(self, capacity, claims=None):
        super().__init__()
        self.capacity, self.claims, self._held_before = capacity, claims, _storages.bytes
        self.operations = self.times_out_of_memory = self.peak = 0

    @property
    def in_use(self):
        return _storages.bytes - self._held_before

    def free_memory(self, device):
        return (self.claims or self.capacity - self.in_use) if device == DEVICE else free_memory(device)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "type_as"):
            return self._moved(function, name, args, kwargs)
        if name == "register_hook" and _storages.holds(args[0]):
            return function(args[0], partial(self._in_a_backward_pass, args[1]))
        is_on_device = self._side_of_result(name, args, kwargs)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device == DEVICE) != is_on_device:
            raise RuntimeError(f"{name} got a generator of another device, {generator.device}")
        result = function(*args, **kwargs)
        return self._allocated(result) if is_on_device else result

    def _side_of_result(self, name, args, kwargs):
        """Tells whether the operation runs on the device, and raises if CUDA would refuse its arguments."""
        if kwargs.get("device") is not None:
            is_on_device = torch.device(kwargs["device"]) == DEVICE
            kwargs["device"] = "cpu" if is_on_device else kwargs["device"]
            return is_on_device
        tensors = _tensors_in(args, kwargs)
        if name == "__set__" or not any(map(_storages.holds, tensors)):
            return False
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert a tensor on the second device to NumPy: use Tensor.cpu() first")
        if name in _CROSSING:
            return _storages.holds(tensors[0])
        if name in ("__getitem__", "__setitem__"):
            return self._side_of_indexing(*args)
        if name not in ("backward", "grad") and any(each.ndim and not _storages.holds(each) for each in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device, and found cpu and {DEVICE}")
        return True

    def _side_of_indexing(self, indexed, index, value=None):
        """The host's indices serve either side, and a plain slice takes values from either."""
        is_on_device, indices = _storages.holds(indexed), _tensors_in(index)
        if not is_on_device and any(each.ndim and _storages.holds(each) for each in indices):
            raise RuntimeError("indices should be on the host, or on the same device as the indexed tensor")
        if indices and isinstance(value, Tensor) and value.ndim and _storages.holds(value) != is_on_device:
            raise RuntimeError("index_put expected its values on the same device as the indexed tensor")
        return is_on_device

    def _attribute(self, getter, tensor):
        attribute, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if attribute not in ("device", "is_cpu", "grad") or not _storages.holds(tensor):
            return value
        return self._allocated(value) if attribute == "grad" else {"device": DEVICE, "is_cpu": False}[attribute]

    def _moved(self, function, name, args, kwargs):
        tensor, is_on_device = args[0], _storages.holds(args[0]) and name != "cpu"
        for target in (*args[1:], *kwargs.values()):
            if isinstance(target, Tensor):
                is_on_device = _storages.holds(target)
            elif isinstance(target, str | torch.device):
                is_on_device = torch.device(target) == DEVICE
        result = function(*args, **kwargs)
        if result.untyped_storage() is not tensor.untyped_storage() and result.dtype == tensor.dtype:
            # To torch the two sides are unequal devices, so it copies even where the tensor is to stay.
            stays = is_on_device == _storages.holds(tensor) and not kwargs.get("copy")
            result = tensor if stays and result.stride() == tensor.stride() else result
        elif result is tensor and is_on_device != _storages.holds(tensor):
            result = tensor.clone()
        return self._allocated(result) if is_on_device else result

    def _in_a_backward_pass(self, hook, gradient):
        self._allocated(gradient)
        with self:
            return hook(gradient)

    def _allocated(self, result):
        self.operations += 1
        before = _storages.bytes
        for tensor in _tensors_in(result):
            _storages.add(tensor)
        if _storages.bytes > before and self.in_use > self.capacity:
            self.times_out_of_memory += 1
            raise torch.OutOfMemoryError(f"the second device is out of memory: it has {self.capacity} bytes")
        self.peak = max(self.peak, self.in_use)
        return result


@contextmanager
def second_device(capacity=2**36, claims=None):
    """Within it, every command of this process runs on the second device."""
    gc.collect()
    with pytest.MonkeyPatch.context() as patch, SecondDevice(capacity, claims) as device:
        patch.setattr(SingleDeviceStrategy, "root_device", property(lambda _: DEVICE))
        patch.setattr("calib_lightning.training.trainer._is_plain_on_the_cpu", lambda _: False)
        patch.setattr(Hardware, "device", lambda _: DEVICE)
        patch.setattr(torch, "Generator", _Generator)
        for name, module in list(sys.modules.items()):
            if name.startswith("calib_lightning.") and getattr(module, "free_memory", None) is free_memory:
                patch.setattr(module, "free_memory", device.free_memory)
        yield device
