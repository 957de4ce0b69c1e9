"""Measuring the candidates for a layer, and keeping the result."""
