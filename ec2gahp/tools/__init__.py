"""Subcommands for people."""
