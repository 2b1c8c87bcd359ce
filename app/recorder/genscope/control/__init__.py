"""The Python side of a target: what genscope and genscope-cli run in a child process, and drive."""
