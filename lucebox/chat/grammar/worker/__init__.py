"""All that runs in the child processes. It must start quickly, so it imports little of lucebox."""
