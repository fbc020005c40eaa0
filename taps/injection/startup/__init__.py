"""The folder that the launcher puts on a command's PYTHONPATH. See `sitecustomize`."""
