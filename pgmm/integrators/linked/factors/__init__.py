"""Factors of the outer effects' curvature: dense, sparse or iterative."""
