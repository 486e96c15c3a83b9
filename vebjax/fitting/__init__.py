"""The eager front door: validation, precision, the choice of method, warnings and names."""
