"""`repeat_interleave` and its gradient."""
