"""A device of its own, "standin", as strict as an accelerator. Importing this registers it for the whole process.

Its tensors refuse to mix with those of the CPU, cannot be float64, and each wait of the host for them is counted.
Their memory is really the CPU's, and the CPU's kernels do the work, so a run's numbers can be compared.
"""

import ctypes
from contextlib import contextmanager

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.autograd.set_multithreading_enabled(False)
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
_reads = []

_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def counting_reads():
    """Gives a list, to which each operator that makes the host wait is added."""
    _reads.clear()
    yield _reads


def _on_device(tensor):
    """The same memory under the device's name. DLPack keeps the type of device after the pointer, and 12 is ours."""
    if tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError("The stand-in device has no float64.")
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
    ctypes.c_int32.from_address(_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = 12
    return torch.from_dlpack(capsule).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _on_cpu(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _map(function, value):
    """Over the tensors in nested lists. torch's `tree_map` would take most of the tests' time."""
    if isinstance(value, list | tuple):
        return (
            [_map(function, each) for each in value] if isinstance(value, list) else tuple(_map(function, list(value)))
        )
    return function(value) if isinstance(value, torch.Tensor) else "cpu" if isinstance(value, torch.device) else value


def _run(operator, *args, **kwargs):
    # As on a GPU, numbers and indices may come from the CPU. Only a mask makes indexing wait.
    indices = [each for each in args[1] if each is not None] if operator.overloadpacket in _INDEXING else None
    if _WAITS.intersection(operator.tags) if indices is None else any(each.dtype == torch.bool for each in indices):
        _reads.append(str(operator))
    given = {}

    def there(tensor):
        if tensor.is_cpu and tensor.ndim and all(tensor is not index for index in indices or ()):
            raise RuntimeError(f"{operator} mixes tensors of the CPU and of the stand-in device.")
        given[id(alias := _on_cpu(tensor))] = tensor
        return alias

    def back(found):
        if id(found) not in given:
            return _on_device(found)
        # An `out` argument may have grown.
        return given[id(found)] if found.shape == given[id(found)].shape else _become(given[id(found)], found)

    args, kwargs = _map(there, args), {name: _map(there, value) for name, value in kwargs.items()}
    return _map(back, operator.overloadpacket(*args, **kwargs))


def _become(tensor, other):
    storage = tensor.untyped_storage()
    moved = storage.data_ptr() != other.untyped_storage().data_ptr()
    place = (
        _on_device(other).untyped_storage() if moved else storage,
        other.storage_offset(),
        other.shape,
        other.stride(),
    )
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *place)


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        _reads.append("copy")
    _on_cpu(target).copy_(_on_cpu(source))
    return target


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL", "PrivateUse1")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("_copy_from", _copy)
# These only change which memory a tensor shows, which the CPU's kernels do for any device.
_views = (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex)
for _view in (*(each.default for each in _views), aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
    _kernels.impl(_view, lambda *args, view=_view: view.redispatch(_CPU_KERNEL, *args))


def _clone(storage, usual=torch.UntypedStorage.clone):
    if storage.device != DEVICE:
        return usual(storage)
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.cpu())).untyped_storage()


# `deepcopy` asks for raw memory, which only a device written in C++ can give.
torch.UntypedStorage.clone = _clone
