"""The engine for posteriors: unbiased estimates of the likelihood, and NUTS in the same frame."""
