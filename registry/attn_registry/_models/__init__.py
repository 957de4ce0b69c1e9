"""The attention layers of a model, from its config alone."""
