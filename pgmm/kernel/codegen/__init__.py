"""Write, compile, cache and call machine code. Nothing here knows of a model."""
