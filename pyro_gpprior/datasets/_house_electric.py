"""The HouseElectric regression task."""

import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ._download import read_cached

URL = (
    "https://archive.ics.uci.edu/static/public/235/"
    "individual+household+electric+power+consumption.zip"
)
WATT_HOURS_PER_KILOWATT_MINUTE = 1000 / 60


@dataclass(frozen=True, eq=False)
class Split:
    """Float32 inputs `(rows, columns)` and targets `(rows,)`, standardised on the training rows."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


def house_electric(path: str | os.PathLike[str] | None = None, *, seed: int = 0) -> Split:
    """Predict the energy that a household's three sub-meters miss, minute by minute.

    The data is "Individual household electric power consumption" by G. Hebrail and A. Berard (UCI
    Machine Learning Repository, CC BY 4.0). The eight inputs are reactive power, voltage,
    intensity, the three sub-meters, day of year and minute of day. The target is active power
    x 1000/60 minus the three sub-meters. Complete rows are shuffled, 7/9 of them go to training,
    and every column is standardised on those.

    Args:
        path: The UCI zip, its text file, or a folder holding either. By default the zip is
            downloaded once, to `$PYRO_GPPRIOR_CACHE` or else `$XDG_CACHE_HOME/pyro_gpprior`.
        seed: Chooses the split, which does not depend on library versions.

    Raises:
        ValueError: The file is damaged, ambiguous or not this data set.
        OSError: The file is missing or the download failed.
    """
    from ._power_file import read_power_file  # pandas is slow to import

    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"`seed` must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    if path is None:
        record = read_cached(URL, "household_power_consumption.zip", read_power_file)
    else:
        record = read_power_file(Path(path).expanduser())

    sub_meters = [record[f"Sub_metering_{number}"] for number in (1, 2, 3)]
    inputs = [
        record["Global_reactive_power"] * WATT_HOURS_PER_KILOWATT_MINUTE,
        record["Voltage"],
        record["Global_intensity"],
        *sub_meters,
        record["Date"] / 365,
        record["Time"] / 1440,
    ]
    target = record["Global_active_power"] * WATT_HOURS_PER_KILOWATT_MINUTE - sum(sub_meters)
    num_train = 7 * len(target) // 9
    # NumPy freezes RandomState's stream; Generator's and torch's may change between releases.
    order = np.random.RandomState(seed).permutation(len(target))

    def standardise(column: np.ndarray) -> Tensor:
        shuffled = column[order]
        train = shuffled[:num_train]
        scale = train.std() if np.ptp(train) > 0 else 1.0
        return torch.from_numpy((shuffled - train.mean()) / scale).float()

    x = torch.stack([standardise(column) for column in inputs], dim=-1)
    y = standardise(target)
    return Split(x[:num_train], y[:num_train], x[num_train:], y[num_train:])
