"""What we know that EC2 may not show yet: the records, their store, and the pure merge."""
