"""The cache-free pass. It stores what it computes, and the checker judges that."""
