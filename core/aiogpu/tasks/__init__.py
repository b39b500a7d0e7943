"""Tasks: the kinds of work that a scheduler runs, and the graph that orders them."""
