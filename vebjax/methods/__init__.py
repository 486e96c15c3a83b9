"""Fitting methods as pure, traceable functions of one problem."""
