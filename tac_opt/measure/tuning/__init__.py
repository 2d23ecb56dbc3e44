"""Finds the fastest right file by trying plans on a target."""
