"""Partitioned execution: blocks in memory, on disk and on Dask workers."""
