"""Every command that reaches AWS, by name."""

from ec2gahp.commands import annex, attachments, keypairs, listings, ping, spot, start, stop
from ec2gahp.commands.base import Command

_ALL: tuple[type[Command], ...] = (
    start.Start,
    stop.StopInstances,
    listings.StatusAll,
    listings.Status,
    spot.StartSpot,
    stop.StopSpot,
    listings.StatusAllSpot,
    spot.StatusSpot,
    keypairs.CreateKeyPair,
    keypairs.DestroyKeyPair,
    attachments.AssociateAddress,
    attachments.AttachVolume,
    attachments.CreateTags,
    ping.ServerType,
    *annex.COMMANDS,
)
COMMANDS = {command.NAME: command for command in _ALL}
