"""The agent, which travels in an instance's user data and runs one job there.

It runs on a stock image, so it is written for Python 3.6 and the standard library, and imports
nothing from outside this folder. All that it shares with the hooks is the manifest that it reads
and the report that it writes: see `ec2gahp.enhanced.manifest`. Every byte here, comments
included, counts against the 16,384 of user data.
"""
