"""Standard errors and degrees of freedom, by each rule that `ddf` and `robust` can name."""
