"""The compiled sweep over rows and clusters, generated from a structure's terms."""
