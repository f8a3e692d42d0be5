"""From records to batches: tasks make examples, which are cached, packed into rows and loaded by step."""
