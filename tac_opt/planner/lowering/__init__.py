"""From a placement to the ops and functions that run. It applies choices and makes none."""
