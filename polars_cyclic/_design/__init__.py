"""Covariates and bases."""
