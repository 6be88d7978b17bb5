"""`omni parity sweep`: the speed, memory and accuracy of several targets. Each target runs in its own process."""
