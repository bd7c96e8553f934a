"""Read a table as people save it."""
