"""Changes to the graph that keep its results. Nothing here knows of devices or prices."""
