"""A device that computes on the CPU, and like a GPU refuses to mix its tensors with the CPU's.

Importing this registers a backend for good, so only a process of its own may do so.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_map, tree_map_only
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


def _compute(op, *args, **kwargs):
    name, owners = op.overloadpacket.__name__, {}
    takes_scalars = torch.Tag.pointwise in op.tags or name in _FILLS

    def down(argument, item):
        if isinstance(item, torch.device):
            return CPU
        if str(argument.type) == "Tensor" and isinstance(item, int | float):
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
        own = owners.get(twin, torch._C._acc.create_empty_tensor((0,), twin.dtype))
        return _laid_over(own, _borrowed(twin.untyped_storage()), twin)

    named = {one.name: partial(tree_map, partial(down, one)) for one in op._schema.arguments}
    plain = [convert(item) for convert, item in zip(named.values(), args, strict=False)]
    return tree_map_only(
        torch.Tensor, up, op(*plain, **{k: named[k](v) for k, v in kwargs.items()})
    )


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
