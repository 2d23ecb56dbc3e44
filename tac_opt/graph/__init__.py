"""What follows from the graph alone: dataflow, sizes and weights."""
