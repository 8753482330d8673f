"""Runs a function once, and records the operations that depend on its inputs.

All else is computed then and there, so work on the data alone is never repeated. Where Python reads
a value that depends on an input, the graph gets a guard. PyTorch's ``make_fx`` does neither, and
takes seconds where this takes a tenth of one.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._util.tracing import tracing
from .graph import (
    DETERMINANTS,
    Graph,
    Guard,
    Node,
    Value,
    all_of,
    name_of,
    returns_several,
    with_each,
)

aten = torch.ops.aten

# They read a shape and no value.
_LIKE = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "is_same_size"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
# They read memory as it is laid out, which a graph does not keep.
_BY_LAYOUT = {"as_strided", "unfold"}
_MASKS = torch.bool, torch.uint8
_RESHAPES = {"view", "_unsafe_view"}
# Their results' shapes depend on values, but not on those of the argument at this position.
_CARRIED = {"masked_select": 0, "bincount": 1}
_READS_IN_PYTHON = {
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__float__,
}
# They read the tensors in a list where no mode sees it.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
OUTLIVING = "changes a tensor that outlives its run"
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OWN_FRAMES = str(Path(torch.__file__).parent), str(Path(__file__).parent)


class Untraceable(Exception):
    """The message completes "the model ..."."""


def trace(function: Callable[..., Sequence[Tensor]], *examples: Tensor) -> Graph:
    """The graph of ``function``, which may take gradients. Each example needs its own memory."""
    recorder = _Recorder()
    inputs = [recorder.bind(one, Value(tuple(one.shape), one.dtype)) for one in examples]
    recorder.inputs = set(recorder.memory)
    with tracing(), _PythonReads(recorder), recorder:
        results = function(*examples)
    outputs = [recorder.read(result) for result in results]
    if recorder.refusal:
        raise Untraceable(recorder.refusal)
    return Graph(inputs, recorder.nodes, outputs, list(recorder.guards.values())).giving(outputs)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class _Memory:
    """A storage that depends on the inputs: what was written to it, and the views known since."""

    # Holding it keeps its address from being used again.
    flat: Tensor
    writes: list[tuple[_Layout, Value]] = field(default_factory=list)
    views: dict[_Layout, Value] = field(default_factory=dict)

    def positions(self, layout: _Layout) -> Tensor:
        return torch.arange(len(self.flat), device=self.flat.device).as_strided(*layout)


class _Recorder(TorchDispatchMode):
    """Writes in place become pure operations, since a tensor is known by its memory and layout."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.guards: dict[Value, Guard] = {}
        self.memory: dict[int | None, _Memory] = {}
        self.made: set[int | None] = {None}
        self.inputs: set[int | None] = set()
        self.known: dict[Hashable, Any] = {}
        # Raised only at the end, where the function cannot catch it.
        self.refusal: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, PyTorch would first import it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        tensors = all_of(Tensor, (*args, *kwargs.values()))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes and name.endswith("_") and not self._is_own(tensors[0]):
            self.refusal = OUTLIVING
        if name in _LIKE or not (is_random or any(map(self.depends, tensors))):
            result = op(*args, **kwargs)
            if not (op.is_view or op._schema.is_mutable) or name == "lift_fresh":
                self.made.update(map(_address, all_of(Tensor, [result])))
            return result
        if name == "index_put_" and _is_a_fill(*args):  # No batch can take a mask as an index.
            (mask,), target = args[1], args[0]
            with self:
                return target.masked_fill_(
                    mask[..., *[None] * (target.ndim - mask.ndim)], args[2].reshape(())
                )
        if torch.Tag.dynamic_output_shape in op.tags or name.startswith("index_put"):
            args = self._with_fixed_shape(name, args)
        operands = with_each(Tensor, self.read, (args, kwargs))
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs, operands)
        try:
            result = op(*args, **kwargs)
        except Exception:
            self.refusal = "catches an error that depends on a latent"
            raise
        if name == "_linalg_check_errors":
            # The model may catch the error. The package's own factors show a failure as NaN.
            if not _caller()[0].startswith(_PACKAGE):
                self.guard(args[0])
        elif name == "_local_scalar_dense":
            self.guard(args[0])
        elif name == "equal":
            self._guard_equality(args[0], args[1], result)
        elif isinstance(result, bool | int | float):
            for tensor in tensors:
                self.guard(tensor)
        elif name in DETERMINANTS and args[0].is_contiguous():
            turned = self._node(aten.transpose.int, ([*operands[0], -2, -1], {}), args)
            self._record(op, (turned, {}), result)
        elif name == "clone":
            self.bind(result, operands[0][0])
        elif result is not None and name not in _BY_LAYOUT:
            self._record(aten.reshape.default if name in _RESHAPES else op, operands, result)
        return result

    def depends(self, tensor: Tensor) -> bool:
        return _address(tensor) in self.memory

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether this run made it."""
        is_made = _address(tensor) in self.made or self.depends(tensor)
        return is_made and _address(tensor) not in self.inputs

    def bind(self, tensor: Tensor, value: Value) -> Value:
        if tensor.layout != torch.strided or tensor.is_complex():
            self.refusal = "computes with sparse or complex tensors"
        elif tensor.numel():
            if (address := _address(tensor)) not in self.memory:
                self.memory[address] = _Memory(_flat(tensor), [(_Layout.of(tensor), value)])
            self.memory[address].views.setdefault(_Layout.of(tensor), value)
        return value

    def read(self, tensor: Tensor) -> Value:
        if not self.depends(tensor):
            return self._constant(tensor)
        memory, layout = self.memory[_address(tensor)], _Layout.of(tensor)
        if tensor.dtype != memory.flat.dtype:
            self.refusal = "reads a tensor's bytes as another type"
        if layout not in memory.views:
            memory.views[layout] = self._gathered(memory, layout)
        return memory.views[layout]

    def guard(self, tensor: Tensor) -> None:
        """The graph holds only where ``tensor`` has the value that it has now."""
        if self.depends(tensor):
            self._guard_equality(tensor, tensor.detach().clone(), True)

    def _guard_equality(self, a: Tensor, b: Tensor, is_equal: bool) -> None:
        if a.shape == b.shape:
            same = self._emit(aten.eq.Tensor, (self.read(a), self.read(b)), a.shape, torch.bool)
            holds = self._emit(aten.all.default, (same,), (), torch.bool) if a.ndim else same
            if not is_equal:
                holds = self._emit(aten.logical_not.default, (holds,), (), torch.bool)
            self.guards.setdefault(holds, Guard(holds, *_caller()))

    def _with_fixed_shape(self, name: str, args: Any) -> Any:
        """A mask decides a shape, so it becomes a constant under a guard."""

        def fixed(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or not self.depends(tensor):
                return tensor
            self.guard(tensor)
            return tensor.clone()

        if not name.startswith("index"):
            return [one if _CARRIED.get(name) == i else fixed(one) for i, one in enumerate(args)]
        if name != "index" and len(args[1]) == 1 and args[2].numel() == 1:
            return args  # It fills, which any mask can do.
        masks = [fixed(i) if i is not None and i.dtype in _MASKS else i for i in args[1]]
        return args[0], masks, *args[2:]

    def _in_place(self, op: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        pure = _without_writing(op)
        if pure is None:
            self.refusal = f"writes into a tensor with {name_of(op)}"
            return op(*args, **kwargs)
        target = args[0]
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
            if not name_of(op).startswith(tuple(_BY_LAYOUT)):
                self._record(pure, operands, target)
            return target
        if not target.numel():
            return op(*args, **kwargs)
        if not self.depends(target):
            flat = _flat(target)
            self.bind(flat, self._constant(flat))
        op(*args, **kwargs)
        (value,) = self._node(pure, operands, [target])
        if any(t.dtype != target.dtype for t in all_of(Tensor, args)):
            value = self._emit(aten.to.dtype, (value, target.dtype), target.shape, target.dtype)
        memory, layout = self.memory[_address(target)], _Layout.of(target)
        earlier = [] if target.numel() == len(memory.flat) else memory.writes
        memory.writes, memory.views = [*earlier, (layout, value)], {layout: value}
        return target

    def _gathered(self, memory: _Memory, layout: _Layout) -> Value:
        """A view that no operation has made since the last write."""
        size, dtype = len(memory.flat), memory.flat.dtype
        whole = torch.arange(size, device=memory.flat.device)
        flat = self._constant(memory.flat.new_zeros(()).expand(size))
        for written, value in memory.writes:
            if (positions := memory.positions(written)).flatten().equal(whole):
                flat = self._emit(aten.reshape.default, (value, [size]), (size,), dtype)
            else:
                operands = flat, [self._constant(positions)], value
                flat = self._emit(aten.index_put.default, operands, (size,), dtype)
        memory.writes = [(_Layout((size,), (1,), 0), flat)]
        if (positions := memory.positions(layout)).flatten().equal(whole):
            return self._emit(aten.reshape.default, (flat, list(layout.shape)), layout.shape, dtype)
        return self._emit(
            aten.index.Tensor, (flat, [self._constant(positions)]), layout.shape, dtype
        )

    def _record(self, op: Any, operands: Any, result: Any) -> None:
        results = list(result) if returns_several(op) else [result]
        for tensor, value in zip(results, self._node(op, operands, results), strict=True):
            if value is not None:
                self.bind(tensor, value)

    def _emit(self, op: Any, args: Any, shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self._node(op, (args, {}), [Value(tuple(shape), dtype)])[0]

    def _node(self, op: Any, operands: Any, like: Sequence[Any]) -> Any:
        """The same operation on the same values is recorded once."""
        args, kwargs = operands
        results = tuple(None if t is None else Value(tuple(t.shape), t.dtype) for t in like)
        node = Node(op, tuple(args), kwargs, results)
        key = op, _key(args), _key([*kwargs.items()])
        if _is_identity(node):
            return args[:1]
        if node.is_random or key not in self.known:
            self.nodes.append(node)
            self.known[key] = results
        return self.known[key]

    def _constant(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided or tensor.is_complex():
            self.refusal = "computes with sparse or complex tensors"
            return Value((), tensor.dtype)
        once = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
        once = once.clone(memory_format=torch.contiguous_format)
        content = hashlib.sha1(once.flatten().view(torch.uint8).cpu().numpy().data).digest()
        key = tuple(tensor.shape), tuple(once.shape), tensor.dtype, tensor.device, content
        return self.known.setdefault(key, Value(tuple(tensor.shape), tensor.dtype, once))


class _PythonReads(TorchFunctionMode):
    """The ways out of PyTorch that are no operation."""

    def __init__(self, recorder: _Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = args[:1] if func in _READS_IN_PYTHON else ()
        if func in _FROM_LISTS:
            given = *args, *(kwargs or {}).values()
            read = all_of(Tensor, (one for one in given if not torch.is_tensor(one)))
        if any(map(self.recorder.depends, read)):
            file, line = _caller()
            self.recorder.refusal = f"takes a value out of PyTorch ({Path(file).name}, line {line})"
        return func(*args, **(kwargs or {}))


def _is_identity(node: Node) -> bool:
    if (result := node.results[0] if node.results else None) is None or not node.args:
        return False
    first, *others = node.args
    if not isinstance(first, Value) or (first.shape, first.dtype) != (result.shape, result.dtype):
        return False
    name = name_of(node.op)
    if name in ("detach", "alias", "reshape", "expand") or (name == "sum" and not first.shape):
        return True
    return name in ("mul", "div", "pow") and not node.kwargs and _is_one(others[0])


def _is_one(item: Any) -> bool:
    if isinstance(item, Value):
        return item.constant is not None and item.constant.numel() == 1 and bool(item.constant == 1)
    return item == 1


def _without_writing(op: Any) -> Any:
    """``add`` for ``add_``."""
    if not (name := name_of(op)).endswith("_"):
        return None
    packet = getattr(aten, f"{name}functional", None) or getattr(aten, name[:-1], None)
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    pure = (one for one in overloads if not one._schema.is_mutable)
    return next((one for one in pure if _types(one) == _types(op)), None)


def _types(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


def _key(item: Any) -> Any:
    return tuple(map(_key, item)) if isinstance(item, list | tuple) else (type(item), item)


def _address(tensor: Tensor) -> int | None:
    is_plain = tensor.layout == torch.strided and tensor.numel() and not tensor._is_zerotensor()
    return tensor.untyped_storage().data_ptr() if is_plain else None


def _flat(tensor: Tensor) -> Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def _caller() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OWN_FRAMES)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_a_fill(target: Tensor, indices: Any, values: Tensor, adds: bool = False) -> bool:
    is_masked = len(indices) == 1 and indices[0].dtype == torch.bool
    return is_masked and values.numel() == 1 and not adds
