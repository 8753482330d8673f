"""Layers of width ``"auto"``: the choice of their bases, and the fit that needs no tuning."""
