"""Find a likelihood's maximum, and say what kind it is."""
