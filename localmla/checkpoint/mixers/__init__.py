"""Token mixers as data, without torch. The halves that run them are in `engine/model/mixers/`."""
