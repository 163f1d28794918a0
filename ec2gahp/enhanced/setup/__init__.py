"""`ec2gahp enhanced setup`: the routes, the bucket, the hooks and HTCondor's configuration."""
