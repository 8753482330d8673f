"""A device that computes on the CPU, and like a GPU refuses to mix its tensors with the CPU's.

Importing this registers a backend for good, so only a process of its own may do so.
"""

from functools import cache, partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
torch.autograd.set_multithreading_enabled(False)

DEVICE, CPU = torch.device("other", 0), torch.device("cpu")
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# They only describe memory, wherever it is.
_LAYOUTS = ("as_strided", "view", "_reshape_alias", "unfold", "set_")
_FILLS = ("fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_")


def _borrowed(real):
    storage = torch._C._construct_storage_from_data_pointer(real.data_ptr(), DEVICE, real.nbytes())
    storage.real = real
    return storage


def _laid_over(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    return set_.redispatch(_AS_ON_CPU, tensor, storage, *layout)


def _twin(tensor):
    """On the CPU, in the same memory."""
    if tensor.is_cpu:
        return tensor
    blank = torch.empty(0, dtype=tensor.dtype, device=CPU)
    real = getattr(tensor.untyped_storage(), "real", blank.untyped_storage())
    return _laid_over(blank, real, tensor)


def _each(convert, item):
    """Far faster than a pytree, and an operator takes no other container."""
    if isinstance(item, list | tuple):
        return type(item)([_each(convert, one) for one in item])
    return convert(item)


@cache
def _described(op):
    name, arguments = op.overloadpacket.__name__, {one.name: one for one in op._schema.arguments}
    return name, arguments, torch.Tag.pointwise in op.tags or name in _FILLS


def _compute(op, *args, **kwargs):
    (name, arguments, takes_scalars), owners = _described(op), {}

    def down(argument, item):
        if isinstance(item, torch.device):
            return CPU
        if isinstance(item, int | float) and str(argument.type) == "Tensor":
            like = next(one for one in args if torch.is_tensor(one))
            return torch.tensor(item, dtype=torch.result_type(like, item), device=CPU)
        if torch.is_tensor(item) and not item.is_cpu:
            owners[twin := _twin(item)] = item
            return twin
        if isinstance(item, torch.Tensor | torch.Generator) and argument.name != "indices":
            is_read = torch.is_tensor(item) and not argument.alias_info
            if not (takes_scalars and is_read and not item.ndim):
                raise RuntimeError(f"The {argument.name} of {name} is on the CPU.")
        if argument.name == "self" and name.startswith(("index", "_index")):
            raise RuntimeError(f"{name} of a tensor on the CPU takes indices from there.")
        return item

    def up(twin):
        if not torch.is_tensor(twin):
            return twin
        own = (
            owners[twin] if twin in owners else torch._C._acc.create_empty_tensor((0,), twin.dtype)
        )
        return _laid_over(own, _borrowed(twin.untyped_storage()), twin)

    pairs = zip(arguments.values(), args, strict=False)
    plain = [_each(partial(down, argument), item) for argument, item in pairs]
    named = {k: _each(partial(down, arguments[k]), item) for k, item in kwargs.items()}
    return _each(up, op(*plain, **named))


def _copy(source, target, non_blocking=False):
    _twin(target).copy_(_twin(source) if torch.is_tensor(source) else source)
    return target


def _unseen(kernel, *args, **kwargs):
    """No mode or transform looks inside a device's kernel."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return kernel(*args, **kwargs)


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", partial(_unseen, _copy), "PrivateUse1")
for _full in torch._C._dispatch_get_all_op_names():
    if _full.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(_full, "CPU"):
        _name, _, _overload = _full.removeprefix("aten::").partition(".")
        _op = getattr(getattr(torch.ops.aten, _name), _overload or "default")
        _kernel = (_op.redispatch, _AS_ON_CPU) if _name in _LAYOUTS else (_compute, _op)
        _LIBRARY.impl(_op, partial(_unseen, *_kernel), "PrivateUse1")

# The backend has no allocator, which copy.deepcopy would ask.
_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda s: (
    _borrowed(_clone(s.real)) if hasattr(s, "real") else _clone(s)
)
