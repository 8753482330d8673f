import importlib.util

# Collecting doctests imports every module, and this package needs its extra.
collect_ignore = [] if importlib.util.find_spec("numpyro") else ["pyro_gpprior/numpyro"]
