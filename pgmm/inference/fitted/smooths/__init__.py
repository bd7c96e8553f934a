"""What follows from a fitted smooth: its degrees of freedom, its test, its band and its size."""
