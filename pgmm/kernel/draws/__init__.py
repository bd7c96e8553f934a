"""Programs for posteriors, in which each lane is a draw and all lanes read the same row."""
