"""The main screen: `view` draws it, `replies` changes the chat, and `screen` has its keys."""
