"""What the manifest lists, by family. Nothing here imports the library."""
