"""What layers remember of a sequence, and who holds each part of that memory."""
