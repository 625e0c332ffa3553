"""What passes between steps: coded names, blocks of examples, and scratch files of arrays."""
