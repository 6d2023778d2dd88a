"""What happens before any worker starts: the settings, and the engine options that they change or rule out."""
