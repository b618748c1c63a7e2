"""State that replicas share: in memory, or on Redis."""
