"""All of `gs.Engine`: it checks requests, hands them to a core, and delivers their text."""
