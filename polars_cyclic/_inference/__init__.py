"""Variances, intervals and tests that know no model."""
