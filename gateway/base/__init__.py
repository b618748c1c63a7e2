"""Small parts that every layer uses.

`principal` says who is calling, and `instance_key` who shares an instance of a backend. The rest are general
tools, such as a bounded cache, supervised background tasks, timers, batching under load, safe file writes
and encryption.
"""
