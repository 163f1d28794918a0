"""Transcripts: their format and redaction, their recording, and their replay."""
