"""From a `Problem` to a plan: the search, and raising its placement into functions."""
