"""Linear Gaussian models, whose integral is closed: ``y ~ N(X beta, V)``.

``V = diag(variances) + sum of Z G Z'`` over the blocks of effects, with ``G = factor @ factor.T``.
The levels of the block with the most effects are the *units*, and the other blocks are *outer*
(Bates, Alday and Kokandakar, arXiv 2505.11674). The rows are reduced once, to a few for each unit
and the cross-products of the rest. Each covariance then costs one small factorisation for each
unit, and one dense one for the outer effects.
"""
