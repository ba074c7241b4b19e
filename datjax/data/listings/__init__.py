"""Examples that are files, images or recordings, as a folder or a manifest lists them."""
