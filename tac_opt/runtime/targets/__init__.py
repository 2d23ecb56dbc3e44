"""The machines on which files are run and timed: this one, a board, or a phone."""
