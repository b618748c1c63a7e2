"""With several replicas, one of them runs each instance, and the others forward calls to it.

`leases` decides which replica that is. `forwarding` carries the calls, and `parts` their large values.
`lease_markers` lets a replica that is cut off from Redis learn that it has lost a lease.
"""
