"""Forecasts, prediction intervals, anomalies and backtests."""
