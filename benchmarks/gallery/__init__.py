"""Custom models, each checked against long chains on a NumPyro twin with an exact GP.

A model has one name in three places: its data in ``datasets``, its Pyro program in ``models`` and
its twin in ``twins``. Making the references needs neither Pyro nor this library.
"""

NAMES = (
    "eight_schools",
    "centred_intercepts",
    "noncentred_intercepts",
    "nested_effects",
    "sleepstudy",
    "binary_pairs",
    "binary_pairs_layer",
    "grouseticks",
    "epilepsy",
    "people_by_bins",
    "tokyo_rainfall",
    "coal",
    "scotland",
    "leukaemia",
    "boston_additive",
    "bin_averages",
    "bounded_tail",
    "von_mises",
    "measurement_error",
    "recursion",
    "crossed_effects",
    "births",
)
