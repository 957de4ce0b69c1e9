"""Running the chosen backend: the bound module, plans and the one-off calls."""
