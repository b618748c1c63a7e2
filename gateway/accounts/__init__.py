"""Each user's own account at a backend: connecting it, and keeping its tokens."""
