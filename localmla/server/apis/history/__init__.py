"""Reads the conversation that a request brings, in any API's shape.

A client sends its whole history with each request and cannot edit it, so one refusal of an earlier
turn would be a refusal of every later one. Nothing here validates: whatever comes is read, repaired
or replaced by a note. Only `new_turn` refuses, and only the user's last message.
"""
