"""Checks of the data, and of pgmm's reading of the model."""
