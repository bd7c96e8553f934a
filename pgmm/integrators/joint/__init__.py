"""Engines on the joint model, which sample or approximate the effects instead of summing them."""
