"""The one door to AWS. Callers use `gateway.Caller.call`; only `sdk` touches the network."""
