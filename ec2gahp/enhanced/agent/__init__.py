"""The agent, which travels in an instance's user data and runs one job there.

It runs on a stock image, so it is written for Python 3.6 and the standard library, and imports
nothing from outside this folder. It shares four formats with the hooks: see `manifest`, `links`
and `heartbeat` in `ec2gahp.enhanced`. Every byte here counts against the 16,384 of user data.
"""
