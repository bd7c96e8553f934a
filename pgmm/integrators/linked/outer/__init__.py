"""The outer effects: their density and mode, Laplace's value, and draws to correct it."""
