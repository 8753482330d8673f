"""Helpers that know nothing of priors, layers or fits."""
