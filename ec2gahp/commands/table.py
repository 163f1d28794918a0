"""Every command that reaches AWS, by name."""

from ec2gahp.commands import annex, attachments, key_pairs, listings, ping, spot, start, stops
from ec2gahp.commands.base import Command

_ALL: tuple[type[Command], ...] = (
    start.Start,
    stops.StopInstances,
    listings.StatusAll,
    listings.Status,
    spot.StartSpot,
    stops.StopSpot,
    listings.StatusAllSpot,
    spot.StatusSpot,
    key_pairs.CreateKeyPair,
    key_pairs.DestroyKeyPair,
    attachments.AssociateAddress,
    attachments.AttachVolume,
    attachments.CreateTags,
    ping.ServerType,
    *annex.COMMANDS,
)
COMMANDS = {command.NAME: command for command in _ALL}
