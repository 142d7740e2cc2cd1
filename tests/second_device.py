"""An accelerator for tests, "sim", of which there are two. They compute on the CPU, and refuse what a GPU refuses.

That is to mix devices in an operation and to become a NumPy array. Like Apple's, they also lack float64, a fused
optimizer and statistics of memory. Importing this makes it PyTorch's accelerator for the rest of the process.
It says nothing of speed, or of a real device's kernels.
"""

import torch
from torch.utils import backend_registration

KIND, COUNT = "sim", 2
aten = torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default, aten._has_compatible_shallow_copy_type.default}
TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class Backend(backend_registration._DummyBackendModule):
    """`torch.sim`. A test may lower `free_bytes`."""

    free_bytes = 2**34

    def device_count(self):
        return COUNT

    def mem_get_info(self, device=None):
        return self.free_bytes, 2**34

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        pass

    def empty_cache(self):
        pass


class OnDevice(torch.Tensor):
    """Reports a sim device, and keeps its `values` on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        if values.dtype == torch.float64:
            raise TypeError(f"{KIND} has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=torch.device(KIND, device.index or 0), **layout)
        tensor.values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _compute(operation, *arguments, **options or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values = other.values

    def __tensor_flatten__(self):
        return ["values"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *_):
        return OnDevice(parts["values"], device)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"{self.values} on {self.device}"

    def __format__(self, specification):
        return format(self.values, specification)

    def tolist(self):
        return self.values.tolist()

    # Transformers and safetensors tell tied weights by these two.
    def data_ptr(self):
        return self.values.data_ptr()

    def untyped_storage(self):
        return self.values.untyped_storage()


def _mapped(function, nested):
    """With `function` applied to each tensor. PyTorch's pytree would take longer than the operations do."""
    if isinstance(nested, torch.Tensor):
        return function(nested)
    if isinstance(nested, dict):
        return {key: _mapped(function, part) for key, part in nested.items()}
    if isinstance(nested, (list, tuple)):
        return type(nested)([_mapped(function, part) for part in nested])
    return nested


def _tensors(*nested):
    _mapped((found := []).append, nested)
    return found


def _compute(operation, *arguments, **options):
    if "_fused_" in operation.name() and "sdp" not in operation.name():
        raise NotImplementedError(f"{KIND} has no {operation}.")
    given = _tensors(arguments, options)
    indices = _tensors(arguments[1]) if operation in TAKE_CPU_INDICES else []
    devices = {t.device for t in given if not (t.is_cpu and (t.ndim == 0 or any(t is index for index in indices)))}
    if len(devices) > 1 and operation not in COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}.")
    device = torch.device(options.get("device") or next(t.device for t in given if isinstance(t, OnDevice)))
    if device.type == KIND and options.get("device"):
        options["device"] = torch.device("cpu")

    def on_cpu(tensor):
        return tensor.values if isinstance(tensor, OnDevice) else tensor

    changed = {id(on_cpu(tensor)): tensor for tensor in given} if operation._schema.is_mutable else {}

    def placed(result):
        if id(result) in changed:
            return changed[id(result)]
        return OnDevice(result, device) if device.type == KIND else result

    arguments, options = _mapped(on_cpu, (arguments, options))
    return _mapped(placed, operation(*arguments, **options))


def _copy_from(source, target, non_blocking=False):
    return _compute(aten.copy_.default, target, source)


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend(KIND, backend)
torch.autograd.set_multithreading_enabled(False)  # Autograd has a thread for the first of the two alone.
torch.accelerator.empty_cache = backend.empty_cache  # A backend in Python has no allocator to ask.
# These make a tensor from none, so that no OnDevice is there to be asked.
library = torch.library.Library("aten", "IMPL")
for factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    library.impl(
        factory, lambda *given, factory=factory, **options: _compute(factory, *given, **options), "PrivateUse1"
    )
library.impl("_copy_from", _copy_from, "PrivateUse1")
