"""What scripts/benchmark runs inside the lab."""
