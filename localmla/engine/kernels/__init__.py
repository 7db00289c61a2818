"""One interface and three back ends: reference (torch), cpu (C++) and gpu (Triton)."""
