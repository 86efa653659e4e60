"""What a request can ask of the device, other than processors, and how its fields become arrays."""
