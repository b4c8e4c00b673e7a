"""Gamma frailty: what the rate model and the intensity model share."""
