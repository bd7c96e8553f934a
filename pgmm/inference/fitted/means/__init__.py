"""Marginal means: rows, their expected response, an average, a scale, and differences."""
