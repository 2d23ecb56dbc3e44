"""What follows from the graph alone: dataflow, sizes, and parts of it on their own."""
