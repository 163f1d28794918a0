"""The first line. It has a module to itself so that it is printed before anything is imported."""

from ec2gahp import __version__

BANNER = b"$GahpVersion: 1.0.0 Dec 25 2026 ec2gahp\\ %s $" % __version__.encode()
