"""Terms whose effects have a known structure: smooths, relatives, maps, fields and series."""
