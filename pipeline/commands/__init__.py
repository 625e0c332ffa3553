"""What each command does, as steps for a runner."""
