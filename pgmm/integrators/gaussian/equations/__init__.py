"""Linear Gaussian models with a smooth or a sparse prior, by Henderson's mixed model equations.

With ``y = X beta + W L z + e``, a constant design ``W``, the blocks' covariance factors in ``L``,
``z ~ N(0, Q^-1)`` and ``e ~ N(0, R)``, the effects' conditional precision is

    C = L' W' R^-1 W L + Q        and        log det V = log det R + log det C - log det Q

One sparse factor of ``C`` gives the likelihood, and its selected inverse the gradient. Both are
smooth in ``L`` through zero, so a variance of zero is an ordinary point.
"""
