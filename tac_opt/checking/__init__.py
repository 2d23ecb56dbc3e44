"""Whether a real accelerator computes what the CPU does, and if not, which ops are at fault."""
