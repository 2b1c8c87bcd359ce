"""Records a serving engine: requests that share a flattened batch and a pool of blocks. Adapters say what it did."""
