"""``engine="pytensor"``: AGHQ and Laplace as plain graphs on the model's own log density."""
