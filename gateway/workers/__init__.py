"""Runs heavy work in other processes, so that one caller's large message cannot hold up the rest.

Parsing, schema checks, path checks and redaction all hold Python's global lock, so a thread would not help.
A job is an ordinary function, the same that runs on the event loop for a small message.

- `pool` runs a job on the event loop if it is quick, and else in a worker process.
- `loop_share` keeps one tenant's many middling jobs from filling the event loop.
- `turns` says whose job is next, and `process` is one worker, seen from both of its ends.
- `unparsed` stands in for a large message until a job needs it. `jobs` has the forms that a job returns.
- `large_requests` reads a request in such a way that its bulk is left for a worker.
- `in_order` keeps notifications in order while some of them are with a worker.
- `in_flight` bounds the bytes of large messages that are in memory, by making their senders wait.
- `pacing` runs a long loop that no worker could, such as the merging of lists, a slice at a time.
"""
