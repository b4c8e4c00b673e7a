"""Read and validate events, intervals, counts, GLM rows and prediction rows."""
