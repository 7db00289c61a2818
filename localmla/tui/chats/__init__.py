"""Chats and knobs: what they are, and how they are kept."""
