"""The commands that condor_annex uses."""

from ec2gahp.commands.base import Command

COMMANDS: tuple[type[Command], ...] = ()
