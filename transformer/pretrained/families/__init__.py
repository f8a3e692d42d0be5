"""Each family of published models is a config of our one model, and a table of its weights' names."""
