"""What the tasks share: their base class, their statistics, and how one is chosen for an output."""
