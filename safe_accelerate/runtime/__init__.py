"""What a rank knows: its state, its job and process groups, its stacks, and the events that features subscribe to."""
