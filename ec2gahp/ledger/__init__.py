"""What we know that EC2 may not show yet: the records, their states, and their store."""
