"""Starting and watching the processes of one node. Imports no Ray."""
