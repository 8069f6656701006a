"""What a recurrence means, on every target: the cell, the checks of a call, and one step forward and backward."""
