"""Reads a `benchmark_model` profile, and ties its rows to a model's ops."""
