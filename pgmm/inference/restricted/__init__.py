"""The restricted likelihood of any model, and its maximum."""
