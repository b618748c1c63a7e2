"""Measures the gateway beside its peers. Run it with scripts/bench."""
