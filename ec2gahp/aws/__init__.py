"""The one door to AWS. Callers use `gateway.Errand.call`; only `sdk` touches the network."""
