"""Rolling-origin evaluation of forecasts, through the public `fit_*` and `predict`."""
