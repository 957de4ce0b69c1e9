"""Calling: the one way from a call to a kernel."""
