"""The response families: their values, links, weights and default priors."""
