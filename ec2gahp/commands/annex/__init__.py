"""The commands that condor_annex uses."""

from ec2gahp.commands.annex import fleets, functions, rules, stacks, upload
from ec2gahp.commands.base import Command

COMMANDS: tuple[type[Command], ...] = (
    fleets.BulkStart,
    fleets.BulkStop,
    fleets.BulkQuery,
    rules.PutRule,
    rules.PutTargets,
    rules.RemoveTargets,
    rules.DeleteRule,
    functions.GetFunction,
    functions.CallFunction,
    upload.Upload,
    stacks.CreateStack,
    stacks.DescribeStacks,
)
