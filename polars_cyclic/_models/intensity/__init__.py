"""Poisson-process regression: ageing, times seasons, times covariates."""
