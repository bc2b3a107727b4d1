"""The options that several commands share: how each is spelled, what it takes, and the struct that it arrives in."""
