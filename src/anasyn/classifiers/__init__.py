"""A frozen pipeline with its rejector, and its file."""
