"""The nonparametric mean cumulative function, and its comparison between groups."""
