"""The paper's figures and tables, apart from those on the UCI data."""

import warnings

from benchmarks.common import run_chosen
from benchmarks.paper.banana import banana
from benchmarks.paper.conditioning import evidence, hypernetwork
from benchmarks.paper.house_electric import variations
from benchmarks.paper.learning import learning, periodic
from benchmarks.paper.posteriors import depth, table_4
from benchmarks.paper.prior_samples import table_3
from benchmarks.paper.stationarity import shift

# Several baselines fit poorly by design, and the paper's network samples its hidden layer.
warnings.filterwarnings("ignore", "The fit is poor|This model would sample several times faster")
commands = learning, periodic, table_3, table_4, depth, banana, shift, hypernetwork, evidence
run_chosen(__doc__, [*commands, variations])
