"""The running half of each token mixer. Its spec is in `checkpoint/mixers/`."""
