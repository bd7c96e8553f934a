"""One module a method, behind the two classes of `base`."""
