"""The rate, intensity and generalised linear models."""
