"""Regression on periodic terms, for binomial, count and Gaussian responses."""
