"""The accelerators that one file can steer, each in a folder behind the interface `Backend`."""
