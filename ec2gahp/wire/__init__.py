"""The protocol: bytes in, requests out, bytes out. No I/O lives here."""
