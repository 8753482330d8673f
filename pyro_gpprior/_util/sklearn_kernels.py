"""A scikit-learn kernel as GPyTorch code. It goes by names, so scikit-learn is never imported."""

import math
from typing import Any

import numpy as np

_ONE_COLUMN = "ExpSineSquared has that equivalent on one column only."


def equivalent(kernel: Any) -> str:
    """Advice whose second line is the code."""
    notes: list[str] = []
    try:
        code = _code(kernel, notes)
    except LookupError as error:
        return f"GPyTorch has no equivalent of {error}. Write one as a subclass of its Kernel."
    lines = ["With the classes of gpytorch.kernels, pass", code] if code else []
    return "\n".join([*lines, *dict.fromkeys(notes)])


def _code(kernel: Any, notes: list[str]) -> str:
    """Empty for noise."""
    is_own = type(kernel).__module__.startswith("sklearn.")
    match type(kernel).__name__ if is_own else None:
        case "Sum":
            return " + ".join(filter(None, (_code(k, notes) for k in (kernel.k1, kernel.k2))))
        case "Product":
            for scale, other in ((kernel.k1, kernel.k2), (kernel.k2, kernel.k1)):
                if type(scale).__name__ == "ConstantKernel":
                    base = _factor(other, notes)
                    return _built(f"ScaleKernel({base})", outputscale=scale.constant_value)
            return f"({_factor(kernel.k1, notes)}) * ({_factor(kernel.k2, notes)})"
        case "Exponentiation" if kernel.exponent in range(1, 13):
            return " * ".join([f"({_factor(kernel.kernel, notes)})"] * int(kernel.exponent))
        case "RBF" | "Matern":
            nu, size = getattr(kernel, "nu", math.inf), np.size(kernel.length_scale)
            options = f"ard_num_dims={size}" * (size > 1)
            if nu == math.inf:
                return _built(f"RBFKernel({options})", lengthscale=kernel.length_scale)
            if nu not in (0.5, 1.5, 2.5):  # GPyTorch's constructor takes no other.
                return _built(f"MaternKernel({options})", lengthscale=kernel.length_scale, nu=nu)
            options = f"nu={nu}, {options}".removesuffix(", ")
            return _built(f"MaternKernel({options})", lengthscale=kernel.length_scale)
        case "RationalQuadratic":
            return _built("RQKernel()", lengthscale=kernel.length_scale, alpha=kernel.alpha)
        case "ExpSineSquared":
            notes.append(f"{_ONE_COLUMN} GPyTorch's lengthscale is the square of its own.")
            values = {"lengthscale": kernel.length_scale**2, "period_length": kernel.periodicity}
            return _built("PeriodicKernel()", **values)
        case "DotProduct":
            return _built("PolynomialKernel(power=1)", offset=kernel.sigma_0**2)
        case "ConstantKernel":
            return f"ConstantKernel().initialize(constant=torch.tensor({kernel.constant_value:#g}))"
        case "WhiteKernel":
            sd = math.sqrt(kernel.noise_level)
            notes.append(f"WhiteKernel belongs in the likelihood, as a noise of sd {sd:g}.")
            return ""
    raise LookupError(repr(kernel))


def _factor(kernel: Any, notes: list[str]) -> str:
    if "WhiteKernel" in repr(kernel):
        raise LookupError("noise inside a product")
    return _code(kernel, notes)


def _built(constructor: str, **values: Any) -> str:
    def show(value: Any) -> str:
        numbers = [float(f"{number:.6g}") for number in np.ravel(value)]
        return f"torch.tensor({numbers})" if len(numbers) > 1 else str(numbers[0])

    return f"{constructor}.initialize({', '.join(f'{k}={show(v)}' for k, v in values.items())})"
