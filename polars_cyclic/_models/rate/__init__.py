"""Su and Lin's cyclic rate model."""
