"""What is true of any PyTorch decoder. Names are hints that make it cheap to watch; what it computes is the evidence."""
