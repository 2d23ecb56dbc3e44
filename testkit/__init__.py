"""Models, and independent judges, that tests and benchmarks share. It is not installed."""
