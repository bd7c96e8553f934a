"""Scalar expressions: one element of a PyTensor graph, simplified and differentiated."""
