"""The methods of a `Fit`, by their job. Each only checks its arguments and passes them on."""
