"""Format version 2: one record for each object that a file holds. See `records.Record`."""
