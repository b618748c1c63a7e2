"""What happens to a request between the client's adapter and the backend's.

Everything here speaks one dialect, the stateless revision of MCP, whichever revision the two ends speak.

- `pipeline` admits a request within its caller's limits, and runs the handler for its method.
- `steps` is the ordered list of what happens to a call of a tool, a prompt or a resource.
- `lists`, `completions`, `listen`, `skills` and `tasks` handle the other methods.
- `output` redacts and bounds all that a backend sends, by `result_filter` and `message_filter`.
- `builtin` holds the tools that the gateway provides itself.
- `approvals` is the queue of calls that wait for a person, and `checks` asks outside services. Both send
  their requests through `posting`.
- `dry_run` takes a call through the same steps with no backend, for `explain` and policy tests.
"""
