"""The few linear offsets through which outer effects and coefficients reach a row."""
