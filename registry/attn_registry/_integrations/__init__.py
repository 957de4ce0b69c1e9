"""Adapters for model libraries."""
