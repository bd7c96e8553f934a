"""Tests of a variance, and of one fit against another."""
