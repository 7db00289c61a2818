"""Decides which tokens each step computes. Nothing here touches a tensor."""
