"""Builds a dataset from mesh files and photos."""
