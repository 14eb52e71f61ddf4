"""The only code that imports PyTorch."""
