"""What is known of particular libraries. base/libraries.py lists them."""
