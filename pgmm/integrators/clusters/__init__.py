"""Independent clusters, each integrated by a rule in its own frame."""
