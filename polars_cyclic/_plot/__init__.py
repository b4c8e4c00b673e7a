"""Altair charts of frames and axis metadata. No module here imports a model."""
