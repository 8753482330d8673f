"""Markov chains on a model's flat log density, in one process or several."""
