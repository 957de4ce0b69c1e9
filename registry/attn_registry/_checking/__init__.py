"""Seeded inputs for a spec, and the comparison of a result with the float64 reference."""
