"""Serves the experts that are not in VRAM: from RAM, by the CPU or across PCIe, or from disk."""
