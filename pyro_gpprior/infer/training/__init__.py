"""Stochastic gradient steps on any loss, with their schedule and checkpoint."""
