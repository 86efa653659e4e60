"""The last check of a finished output's JSON, for the faults that a mask cannot block."""
