"""The single calls of torch that lead to one value, for the second pass of a comparison."""
