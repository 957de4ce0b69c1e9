"""Running the chosen backend. The entry points are here, and the folders are its stages."""
