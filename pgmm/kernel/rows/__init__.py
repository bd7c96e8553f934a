"""The sweep over rows and clusters: its layout, and a program for each stage."""
