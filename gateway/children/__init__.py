"""Starting, confining and ending the processes of stdio backends."""
