"""The PyMC model as it was declared: its variables' roles, and the graphs of its densities."""
