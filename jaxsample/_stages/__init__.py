"""What a request can ask of the device, a file each."""
