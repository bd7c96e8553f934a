"""A fit, and all that follows it."""
