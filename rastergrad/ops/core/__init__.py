"""What every op is made of. Modules that import Triton are loaded only by kernel modules."""
