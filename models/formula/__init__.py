"""From the text of a formula and a table's columns to design matrices."""
