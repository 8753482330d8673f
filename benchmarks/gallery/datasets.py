"""Each model's arguments, in order, as NumPy arrays."""

import numpy as np


def _table(folder, name):
    path = folder / "models" / f"{name}.csv"
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


def _standardised(values):
    return (values - values.mean(0)) / values.std(0)


def _codes(labels):
    return np.unique(labels, return_inverse=True)[1]


def eight_schools(folder):
    return {
        "error": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
        "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    }


def _intercepts(scale, seed):
    rng = np.random.default_rng(seed)
    x, group = rng.uniform(-2, 2, 150), np.arange(150) % 30
    mean = np.sin(2 * x) + rng.normal(0, scale, 30)[group]
    return {"x": x, "group": group, "y": rng.normal(mean, 0.5)}


def centred_intercepts(folder):
    """Weak effects, which the centred form suits least."""
    return _intercepts(0.15, seed=1)


def noncentred_intercepts(folder):
    return _intercepts(0.5, seed=2)


def nested_effects(folder):
    """Twelve schools of four classes of four pupils."""
    rng = np.random.default_rng(3)
    school_of_class, classroom = np.arange(48) // 4, np.arange(192) // 4
    level = rng.normal(rng.normal(0, 0.6, 12)[school_of_class], 0.3)
    x = rng.uniform(-2, 2, 192).round(1)
    y = rng.normal(np.tanh(2 * x) + level[classroom], 0.4)
    return {"x": x, "classroom": classroom, "school_of_class": school_of_class, "y": y}


def sleepstudy(folder):
    table = _table(folder, "sleepstudy")
    return {
        "days": _standardised(table["Days"]),
        "subject": _codes(table["Subject"]),
        "y": _standardised(table["Reaction"]),
    }


def binary_pairs(folder):
    rng = np.random.default_rng(4)
    group = np.arange(2000) // 2
    y = rng.logistic(rng.normal(0, 3, 1000)[group]) > 0
    return {"group": group, "y": y.astype(float)}


def binary_pairs_layer(folder):
    """The same rows, with an input for a constant kernel to ignore."""
    return {"x": np.linspace(-1, 1, 2000), **binary_pairs(folder)}


def grouseticks(folder):
    table = _table(folder, "grouseticks")
    return {
        "height": _standardised(table["HEIGHT"]),
        **{name: _codes(table[name.upper()]) for name in ("year", "brood", "location")},
        "y": table["TICKS"].astype(float),
    }


def epilepsy(folder):
    table = _table(folder, "epilepsy")
    columns = [table["trt"] != "placebo", table["V4"], _standardised(table["lage"])]
    return {
        "baseline": _standardised(table["lbase"]),
        "covariates": np.column_stack(columns),
        "subject": _codes(table["subject"]),
        "y": table["y"].astype(float),
    }


def people_by_bins(folder):
    """Counts for 40 people in each of 24 bins of time."""
    rng = np.random.default_rng(5)
    time = np.linspace(-2, 2, 24)
    log_rate = 0.7 * np.sin(2 * time) + rng.normal(0, 0.6, (40, 1))
    return {"time": time, "y": rng.poisson(np.exp(log_rate)).astype(float)}


def tokyo_rainfall(folder):
    table = _table(folder, "tokyo_rainfall")
    return {
        "season": table["time"] / 366,
        "years": table["n"].astype(float),
        "y": table["y"].astype(float),
    }


def coal(folder):
    counts, edges = np.histogram(_table(folder, "coal")["date"], np.arange(1851, 1964))
    return {"year": _standardised(edges[:-1]), "y": counts.astype(float)}


def scotland(folder):
    table = _table(folder, "scotland")
    table = table[np.argsort(table["Region"])]
    adjacency = np.zeros((len(table), len(table)))
    for line in (folder / "models" / "scotland.graph").read_text().strip().splitlines()[1:]:
        region, _, *neighbours = (int(word) - 1 for word in line.split())
        adjacency[region, neighbours] = 1
    return {
        "outdoors": _standardised(table["X"]),
        "expected": table["E"],
        "adjacency": adjacency,
        "y": table["Counts"].astype(float),
    }


def leukaemia(folder):
    """Every fifth patient, since the twin factorises the field's covariance at each step."""
    table = _table(folder, "leukaemia")[::5]
    place = np.column_stack([table["xcoord"], table["ycoord"]])
    columns = [table[name] for name in ("age", "sex", "wbc", "tpi")]
    return {
        "place": 4 * (place - place.mean(0)),
        "covariates": _standardised(np.column_stack(columns)),
        "years": table["time"] / 365.25,
        "died": table["cens"].astype(float),
    }


def boston_additive(folder):
    """Smooths of LSTAT, RM, DIS and NOX, and five linear terms, for 300 log prices."""
    table = np.loadtxt(folder / "uci" / "boston" / "data.csv", delimiter=",", skiprows=1)
    table = table[np.random.default_rng(6).permutation(len(table))[:300]]
    table[:, [0, -1]] = np.log(table[:, [0, -1]])
    table = _standardised(table)
    return {"x": table[:, [12, 5, 7, 4]], "linear": table[:, [0, 10, 9, 6, 3]], "y": table[:, -1]}


def bin_averages(folder):
    x, weights = np.linspace(-3, 3, 200), np.repeat(np.eye(25), 8, axis=1) / 8
    mean = weights @ (np.sin(3 * x) + np.cos(5 * x) / 2)
    return {"x": x, "weights": weights, "y": np.random.default_rng(7).normal(mean, 0.05)}


def bounded_tail(folder):
    """Generalised Pareto excesses with a shape of -0.25."""
    x, uniform = np.linspace(-3, 3, 200), np.random.default_rng(8).random(200)
    return {"x": x, "y": 4 * np.exp(np.sin(x) / 2) * (1 - uniform**0.25)}


def von_mises(folder):
    x = np.linspace(-3, 3, 80)
    return {"x": x, "y": np.random.default_rng(9).vonmises(2.5 * np.sin(x), 10)}


def measurement_error(folder):
    rng = np.random.default_rng(10)
    x = rng.normal(size=60)
    return {"seen": rng.normal(x, 0.3), "y": rng.normal(np.sin(2 * x), 0.15)}


def recursion(folder):
    pushes, path = 1.5 * np.sin(0.7 * np.arange(15)), [0.0]
    for push in pushes:
        path.append(path[-1] + 0.4 * (push - np.tanh(2 * path[-1])))
    return {"pushes": pushes, "y": np.random.default_rng(11).normal(path[1:], 0.1)}


def crossed_effects(folder):
    rng = np.random.default_rng(12)
    x = rng.uniform(-2, 2, 20_000)
    user, item = rng.integers(1000, size=len(x)), rng.integers(300, size=len(x))
    effects = rng.normal(0, 0.5, 1000)[user] + rng.normal(0, 0.3, 300)[item]
    y = rng.poisson(np.exp(0.5 + 0.6 * np.sin(2 * x) + effects))
    return {"x": x, "user": user, "item": item, "y": y.astype(float)}


def births(folder):
    """Time is in years from the middle of the series, and Monday is weekday 0."""
    table = _table(folder, "births")
    return {
        "time": (table["id"] - table["id"].mean()) / 365.25,
        "weekday": table["day_of_week"] - 1,
        "day": table["day_of_year2"] - 1,
        "y": _standardised(np.log(table["births"])),
    }
