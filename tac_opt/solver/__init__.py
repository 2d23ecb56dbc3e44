"""Finds and proves the cheapest placement of a `Problem`."""
