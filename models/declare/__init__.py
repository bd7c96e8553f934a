"""From a formula's design to a plain PyMC model."""
