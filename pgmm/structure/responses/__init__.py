"""Each response's distribution, mean and linear predictor."""
