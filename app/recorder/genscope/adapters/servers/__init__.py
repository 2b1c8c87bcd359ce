"""What all inference servers share: requests in one flattened batch, and a pool of blocks."""
