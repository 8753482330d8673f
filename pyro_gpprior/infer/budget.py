"""What each stage of a fit may spend. Work is in multiplications, of which a core does some 2e10 a
second. It is never in seconds, so a seed repeats a fit on any machine.
"""

# What these cost: an entry of a kernel's matrix, a row's likelihood at one node, and an entry of
# any tensor that the model computes.
KERNEL_ENTRY, NODE, OPERATION = 150, 400, 50
# The solves that a likelihood other than a Gaussian takes, from a nearby solution.
UPDATES = 3

# Up to here, every row can be an anchor. Beyond, the search begins on a sample of the rows.
EXACT_ROWS, SAMPLED_ROWS = 10_000, 8192
# On fewer, a rough function has an anchor a row, and a design of the hyperparameters.
ROWS_FOR_NEIGHBOURS = 2500
# The predictors in a cell of the search, at first and at most.
FIRST_CELL, LARGEST_CELL = 256, 2500
# One solve of the search, all those that measure its curvature, and one on more than the sample.
SEARCH_STEP, CURVATURE, SEARCH_ON_MORE_ROWS = 4e9, 2e11, 5e9
# Beyond both, classes are factorised: the predictors, and one solve on enough anchors.
JOINT_PREDICTORS, JOINT_STEP = 1500, 5e9
# The whole of a search by neighbours, unless the rows are under twice the sample.
SEARCH_BY_NEIGHBOURS = 3e11
# The whole of the search for other modes.
OTHER_MODES = 1.5e10

# The importance sample of the hyperparameters, and its extension while too few points count.
IMPORTANCE, LONG_IMPORTANCE = 3e10, 2e11
# Where there can be no such sample, the gradients that find their mean.
SKEWNESS = 4e11
# The solves at the points of their design: at its full size, at its smallest, and where one solve
# cannot take its place. That last allows an anchor for each of so many rows.
DESIGN, SMALLEST_DESIGN, NEEDED_DESIGN, ROWS_FOR_A_DESIGN = 5e10, 3e11, 5e12, 5000

# To find a curved ridge, and to follow it.
RIDGES = 2e12
# To move the draws of a Gaussian approximation toward the posterior.
REFINEMENT = 1e11

# The Gram matrix of the last solve: on few rows, on many, and after an interrupt.
SOLVE, SOLVE_ON_MANY_ROWS, SALVAGE = 1e12, 5e11, 1e10
# That of a mean field, which takes a dozen.
FACTORISED_SOLVE = 2e10
ANCHORS_ON_MANY_ROWS = 2048
# Beyond, neighbours in many dimensions are too slow to be tried beside a learned layer.
ROWS_FOR_A_CONTEST = 200_000
# Where cells or neighbours are too few, the covariance of all the rows is factored, up to these.
ROWS_TO_FACTOR = 20_000
# That of a learned layer. Past it, Adam's weights stay, and some rows stand for all.
LEARNED_SOLVE, ROWS_FOR_SPREAD = 4e11, 60_000

# A Gram matrix at each step of a stochastic guide: to aim at, and at most.
GUIDE_STEP, LONGEST_GUIDE_STEP = 1e9, 2e10
# At each step of NUTS: the anchors' Gram matrix, without and with a marginal.
NUTS_STEP, NUTS_STEP_WITH_MARGINAL = 2e10, 1e12
# To integrate the Gaussian latents out there, and to whiten them anew.
COLLAPSE, WHITENING = 3e10, 3e8
# Either of those, where a fixed whitening would serve almost as well.
CONVENIENCE = 1e7
# The whole of a run of NUTS that run_svi starts by itself.
MENDING = 2e13

# The values in the largest tensor of a batch of solves, or of a chunk of rows.
BATCH, CHUNK = 2**21, 2**23

# Of the design that a solve by neighbours holds, and the weights whose precision it factors.
DENSE_ENTRIES, WEIGHTS_BY_NEIGHBOURS = 2**25, 6000
# Of the precision's blocks for the groups.
GROUPED_ENTRIES = 2**26
# Of all the groups together: a thousand draws of them take a gigabyte.
GROUPED_WEIGHTS, _FEWEST_WEIGHTS_OF_A_GROUP = 250_000, 8


def weights_of_a_group(count: int) -> int:
    """The most that each of ``count`` groups can have."""
    most = min(GROUPED_WEIGHTS / count, (GROUPED_ENTRIES / 8 / count) ** 0.5)
    return max(int(most), _FEWEST_WEIGHTS_OF_A_GROUP)
