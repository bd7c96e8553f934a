"""From traced densities to terms: predictors, blocks of effects, and whitened inputs."""
