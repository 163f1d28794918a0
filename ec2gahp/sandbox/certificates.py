"""A throw-away certificate authority, and the files that a client needs from it."""

import ssl
from pathlib import Path

import trustme


class Certificates:
    def __init__(self, folder: Path, *, demand_client: bool) -> None:
        authority = trustme.CA()
        self.trusted = _server_context(authority)
        self.untrusted = _server_context(trustme.CA())
        self.ca_file = folder / "ca.pem"
        self.client_cert_file = folder / "client.pem"
        self.client_key_file = folder / "client.key"
        client = authority.issue_cert("client.invalid")
        authority.cert_pem.write_to_path(self.ca_file)
        client.cert_chain_pems[0].write_to_path(self.client_cert_file)
        self.client_key_file.touch(0o600)
        client.private_key_pem.write_to_path(self.client_key_file)
        if demand_client:
            authority.configure_trust(self.trusted)
            self.trusted.verify_mode = ssl.CERT_REQUIRED


def _server_context(authority: trustme.CA) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost", "*.us-east-1.lab.test").configure_cert(context)
    return context
