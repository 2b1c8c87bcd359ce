"""What is true of any PyTorch decoder. Names only make it cheap to watch; what it computes is the evidence."""
