"""The restricted likelihood, and the standard errors and degrees of freedom that it gives."""
