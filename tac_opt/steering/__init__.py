"""Marks in one file that make a stock runtime divide it as the plan does."""
