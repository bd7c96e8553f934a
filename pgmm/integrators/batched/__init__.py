"""The likelihoods of many responses on one design, by the programs that serve one."""
