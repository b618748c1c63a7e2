"""The history: a bounded copy of recent audit lines, which operators search.

It is a folder of plain files, each a few megabytes of lines. Adding to it costs one write for a whole batch
of lines, where a database would cost several microseconds for each. There is no index: a search looks for
the bytes of a field, which runs at the speed of memory, and parses only the lines that have them.

`segments` names, lists and reads the files, and `writing` adds and deletes them. `queries` searches their
lines, and `counting` adds them up.
"""
