"""Programs for sparse matrices: products, a Cholesky factor, and a search by blocks."""
