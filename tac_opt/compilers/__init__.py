"""Vendors' compilers, which say what their chips run."""
