"""Finds and proves the cheapest placement of a `Problem`.

`optimize` is the way in. It scales the prices, and `portfolio` then sets three solvers to work on
one `SearchState`: `presolve`, `cp_sat` and `beam`.
"""
