"""Posteriors and evidence, with the effects integrated out."""
