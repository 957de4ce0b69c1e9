"""Plain frozen data. Nothing here imports torch, or any other part of the package."""
