"""Transcripts: their format, their redaction, and their recording. tools/replay runs them."""
