"""Makes the system calls that a child may not make by itself.

Landlock cannot tell one host from another, and does not cover `chmod`. So the child's seccomp filter holds
such calls, and a thread of the gateway, the child's supervisor, answers them (see seccomp_unotify(2)):

    child:       connect(5, "10.0.0.7:5432")      waits
    supervisor:  copies the address out of the child's memory, checks the copy, connects with the copy
    child:       gets the result, then reads and writes the socket with no further help

One rule keeps this safe. The child's other threads can change its memory and its descriptors at any
moment, so the supervisor never checks a call and then lets the kernel run it. It either makes the call
itself, on its own copies, or lets through (`proceed`) a call that is harmless whatever its arguments are.
The one exception is a process id, which is passed by value.

| File | Answers |
|---|---|
| `streams.py` | TCP and Unix sockets |
| `datagrams.py` | UDP sockets |
| `name_service.py` | DNS queries, over either |
| `metadata.py` | Changes of a file's mode, owner and times |
| `opens.py` | Opens that Landlock cannot judge finely enough, and reports of refused writes |
| `watches.py` | inotify |
| `processes.py` | Changes of a process's priority, and on older kernels signals |
| `standby.py` | Opens, in the second that a child has left after the gateway was killed |
"""
