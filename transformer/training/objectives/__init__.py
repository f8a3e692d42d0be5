"""What a step minimises. An objective gives a `Loss` for one microbatch."""
