"""EC2 Enhanced: ordinary jobs run on instances, through the Job Router. See docs/enhanced.md."""
