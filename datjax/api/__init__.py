"""What Python callers use. The commands are thin callers of it too."""
