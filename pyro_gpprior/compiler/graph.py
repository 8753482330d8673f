"""A traced function: pure ATen operations in order, and the conditions under which they hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

T = TypeVar("T")

_VALUES_AT_ONCE = 2**22
# Where vmap has to loop over an operation, each turn can copy the whole batch.
_MOST_AT_ONCE = 256
# The results of these that are right with either sign.
_VECTORS = {"_linalg_eigh": (1,), "_linalg_svd": (0, 2)}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. A ``constant`` keeps one entry along any axis that it repeats."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        assert self.constant is not None
        return self.constant.expand(self.shape)


class CannotLower(Exception):
    """The message is the name of an operation that has no form in JAX."""


class Node(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value | None, ...]

    @property
    def operands(self) -> list[Value]:
        return all_of(Value, (*self.args, *self.kwargs.values()))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


class Guard(NamedTuple):
    """Python read a value here. The graph is right only where ``holds`` is true."""

    holds: Value
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}, line {self.line}"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    guards: Sequence[Guard] = field(default_factory=list)

    def giving(self, outputs: Sequence[Value]) -> "Graph":
        """With only the operations that these and the guards need."""
        nodes = self.between(self.inputs, [*outputs, *(one.holds for one in self.guards)]).nodes
        return Graph(self.inputs, nodes, outputs, self.guards)

    def between(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Graph":
        """The part that makes some of its values from others, without the guards."""
        given = set(inputs)
        needed, kept = set(outputs) - given, []
        for node in reversed(self.nodes):
            # A draw that is not used still moves the generator.
            if node.is_random or not needed.isdisjoint(node.results):
                needed.update(set(node.operands) - given)
                results = tuple(None if v in given else v for v in node.results)
                kept.append(node._replace(results=results))
        return Graph(inputs, kept[::-1], outputs)

    def in_float64(self, device: torch.device | None = None) -> "Graph":
        """With every real tensor in float64, and every tensor on any ``device``.

        Eigenvectors and singular vectors are still found as they were, since their signs change
        with the precision.
        """
        wide, same = _converter(device, torch.float64), _converter(device, None)
        read = {*self.outputs, *(value for node in self.nodes for value in node.operands)}
        found = ((node, _VECTORS.get(name_of(node.op), ())) for node in self.nodes)
        vectors = [node.results[index] for node, indices in found for index in indices]
        kept = [v for v in vectors if v and v in read and v.dtype != torch.float64]
        ends = [*self.outputs, *(guard.holds for guard in self.guards)]

        def cast(source: Value, result: Value) -> Node:
            return Node(torch.ops.aten.to.dtype, (source, result.dtype), {}, (result,))

        nodes = [cast(wide(value), same(value)) for value in self.inputs]
        nodes += [Node(n.op, *same(n[1:])) for n in self.between(self.inputs, kept).nodes]
        nodes += [cast(same(value), wide(value)) for value in kept]
        nodes += [Node(n.op, *wide(n[1:])) for n in self.between([*self.inputs, *kept], ends).nodes]
        guards = [guard._replace(holds=wide(guard.holds)) for guard in self.guards]
        return Graph(wide(self.inputs), nodes, [], guards).giving(wide(self.outputs))

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """The outputs, which can be differentiated, mapped and traced again."""
        return self._function(*inputs)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch's operators cannot be pickled, but their names can."""
        nodes = [node._replace(op=str(node.op)) for node in self.nodes]
        return _unpickled, (self.inputs, nodes, self.outputs, self.guards)

    @cached_property
    def constants(self) -> list[Value]:
        used = [value for node in self.nodes for value in node.operands] + [*self.outputs]
        return [value for value in dict.fromkeys(used) if value.constant is not None]

    @property
    def sizes(self) -> list[int]:
        return [torch.Size(v.shape).numel() for node in self.nodes for v in node.results if v]

    def __call__(self, *inputs: Tensor) -> tuple[list[Tensor], str | None]:
        """The outputs, and the place of the first guard that fails, if any does."""
        with torch.no_grad():
            outputs, checks = self._function(*inputs)
        pairs = zip(self.guards, checks, strict=True)
        return outputs, next((guard.place for guard, holds in pairs if not holds), None)

    @torch.no_grad()
    def mapped(self, first: Tensor, *others: Tensor) -> tuple[list[Tensor], bool]:
        """The outputs for each entry of ``first``, and whether the guards hold for them all."""
        count = min(_VALUES_AT_ONCE // max(self.sizes, default=1), _MOST_AT_ONCE)
        run = torch.vmap(self._function, (0, *[None] * len(others)), randomness="different")
        with _without_notices():
            groups = zip(*(run(part, *others) for part in first.split(max(count, 1))), strict=True)
        outputs, checks = ([torch.cat(p) for p in zip(*group, strict=True)] for group in groups)
        return outputs, all(holds.all() for holds in checks)

    @cached_property
    def _function(self) -> Callable[..., tuple[list[Tensor], list[Tensor]]]:
        """Straight-line Python, which frees each tensor after its last use."""
        scope: dict[str, Any] = {}
        names = {value: f"x{index}" for index, value in enumerate(self.inputs)}

        def text(item: Any) -> str:
            if isinstance(item, list | tuple):
                return f"[{', '.join(map(text, item))}]"
            if isinstance(item, Value) and item.constant is None:
                return names[item]
            name = f"c{len(scope)}"
            scope[name] = item.tensor if isinstance(item, Value) else item
            return name

        returned = [*self.outputs], [guard.holds for guard in self.guards]
        last_use = {v: index for index, node in enumerate(self.nodes) for v in node.operands}
        kept = set(all_of(Value, returned))
        lines = [f"def run({', '.join(names.values())}):"]
        for index, node in enumerate(self.nodes):
            arguments = [*map(text, node.args), *(f"{k}={text(v)}" for k, v in node.kwargs.items())]
            targets = [f"v{index}_{position}" for position in range(len(node.results))]
            names |= {v: name for v, name in zip(node.results, targets, strict=True) if v}
            target = f"{', '.join(targets)}," if returns_several(node.op) else targets[0]
            lines.append(f"{target} = {text(_quickest(node.op))}({', '.join(arguments)})")
            spent = {v for v in node.operands if last_use[v] == index and v.constant is None}
            lines += [f"del {names[value]}" for value in spent - kept]
        exec("\n ".join([*lines, f"return {text(returned[0])}, {text(returned[1])}"]), scope)
        return scope["run"]


def _converter(device: torch.device | None, dtype: torch.dtype | None) -> Callable[[Any], Any]:
    """Gives arguments on any ``device``, the real ones in any ``dtype``. A value has one image."""

    @cache
    def one(old: Any) -> Any:
        if isinstance(old, torch.dtype):
            return dtype if dtype and old.is_floating_point else old
        if isinstance(old, torch.device):
            return device or old
        constant = None if old.constant is None else old.constant.to(device, one(old.dtype))
        return Value(old.shape, one(old.dtype), constant)

    return partial(with_each, (Value, torch.dtype, torch.device), one)


def all_of(kind: type[T], items: Iterable[Any]) -> list[T]:
    """Those among ``items``, and in any lists there."""
    found = []
    for item in items:
        if isinstance(item, list | tuple):
            found += all_of(kind, item)
        elif isinstance(item, kind):
            found.append(item)
    return found


def with_each(kind: Any, function: Callable[[Any], Any], item: Any) -> Any:
    """Some arguments, with ``function`` of each one of that ``kind`` in its place."""
    if isinstance(item, list | tuple):
        return [with_each(kind, function, one) for one in item]
    if isinstance(item, dict):
        return {key: with_each(kind, function, one) for key, one in item.items()}
    return function(item) if isinstance(item, kind) else item


def _unpickled(inputs: Any, nodes: Sequence[Node], outputs: Any, guards: Any) -> Graph:
    nodes = [node._replace(op=attrgetter(node.op)(torch.ops)) for node in nodes]
    return Graph(inputs, nodes, outputs, guards)


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def returns_several(op: Any) -> bool:
    returns = op._schema.returns
    return len(returns) > 1 or isinstance(returns[0].type, torch.ListType)


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """``function`` of each entry along the first axis of some tensors, in any containers."""
    if len(tree_leaves(batches)[0]) == 1:
        return tree_map(lambda v: v[None], function(*tree_map(lambda v: v[0], batches)))
    with _without_notices():
        return torch.vmap(function)(*batches)


@contextmanager
def _without_notices() -> Iterator[None]:
    """PyTorch prints one for each operation that ``vmap`` has to loop over."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


def _cholesky_or_nan(matrix: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """A graph raises nothing, so a failure must show in all that is made from the factor."""
    root, info = torch.linalg.cholesky_ex(matrix, upper=upper)
    return root * torch.where(info == 0, 1.0, torch.nan).to(root)[..., None, None], info


def _by_columns(op: Any, matrix: Tensor) -> Any:
    return op(matrix.mT.contiguous().mT)


# Given a contiguous matrix, these factor its transpose. A graph keeps no layout, so it never is.
DETERMINANTS = ("_linalg_det", "_linalg_slogdet")
_STAND_INS: dict[str, Callable[..., Any]] = {
    "linalg_cholesky_ex": _cholesky_or_nan,
    **{name: partial(_by_columns, getattr(torch.ops.aten, name)) for name in DETERMINANTS},
    # The operator has no derivative.
    "copy": lambda target, source, *_: source.to(target.dtype).expand_as(target),
    # Under vmap, these operators print warnings about resized results.
    "log_sigmoid_forward": lambda x: (torch.nn.functional.logsigmoid(x), (-x.abs()).exp()),
    "log_sigmoid_backward": lambda grad, x, buffer: grad * torch.sigmoid(-x),
}
# These take the operator's own arguments as methods, at a third of the cost of a call.
_METHODS = {
    *("add", "sub", "mul", "div", "neg", "pow", "exp", "log", "sqrt", "mm", "bmm", "mv", "t"),
    *("reshape", "expand", "permute", "transpose", "squeeze", "unsqueeze", "select", "diagonal"),
}


def _quickest(op: Any) -> Callable[..., Any]:
    if (name := name_of(op)) in _STAND_INS:
        return _STAND_INS[name]
    return getattr(torch, name, None) or getattr(Tensor, name) if name in _METHODS else op
