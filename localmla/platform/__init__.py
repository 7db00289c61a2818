"""Every call to the operating system and the GPU's driver."""
