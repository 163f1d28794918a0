"""Launches, stops and key pairs, each exactly once. Only this package writes the ledger."""
