"""Decides where a child may connect, and which names it may look up.

`rules.py` holds the decision, and `reserved.py` and `callers_backends.py` the addresses that no child may
reach. The supervisor package enforces them.
"""
