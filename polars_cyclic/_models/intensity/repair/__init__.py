"""Kijima's imperfect repair: the intensity model on virtual ages."""
