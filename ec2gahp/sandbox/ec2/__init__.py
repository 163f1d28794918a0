"""The part of EC2 that the front answers itself: instances, spot requests, fleets, key pairs.

moto has no tokens, no history to lag behind, and lists slowly, so these live here. It keeps the
rest: networks, groups, addresses and volumes.
"""
