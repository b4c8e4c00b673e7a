"""The public classes and functions: signatures and docstrings."""
