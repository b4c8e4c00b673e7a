"""The saved-model format: schema, migrations and file I/O."""
