"""`fit.plot` and `history.plot`: they compute the frames that `_plot` draws."""
