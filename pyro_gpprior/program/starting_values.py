"""Keeps Pyro's parameter store from changing the tensors that parameters start from."""

from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn


class ProtectStarts(Messenger):
    """The store trains a contiguous start in place, and turns on its ``requires_grad``.

    Of any other it trains a copy, which a module never reads. Here it gets a copy of a constant,
    and takes a parameter itself, in any layout and still frozen.
    """

    _lent: tuple[Tensor, Tensor, bool] | None = None

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["value"] is not None or msg["fn"] != store.get_param or len(msg["args"]) < 2:
            return
        name, start = msg["args"]
        if name in store:
            return
        start = start() if callable(start) else start
        if isinstance(start, Tensor):
            if isinstance(start, nn.Parameter) or (start.is_leaf and start.requires_grad):
                self._lent = start, start.data, start.requires_grad
                start.data = start.data.contiguous()
            else:
                start = start.detach().clone()
        msg["args"] = name, start

    def _pyro_post_param(self, msg: Any) -> None:
        if self._lent is not None:
            (parameter, data, is_trained), self._lent = self._lent, None
            parameter.data = data
            parameter.requires_grad_(is_trained)
