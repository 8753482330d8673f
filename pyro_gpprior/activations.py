"""Activations for :func:`~pyro_gpprior.transfer_prior`.

Each is an elementwise :class:`torch.nn.Module`. Pass an instance as ``activation=`` to choose its
size; it is copied, never changed. Any other elementwise module works too. As with any PyTorch
layer, a new one's starting values come from the global random generator.
"""

from .network.activations import MLP, RBF, Matern, Periodic, PiecewiseLinear, Rational

__all__ = ["MLP", "RBF", "Matern", "Periodic", "PiecewiseLinear", "Rational"]
