"""`tac-opt explain`: what would help most, and how sure the answer is, by solving again."""
