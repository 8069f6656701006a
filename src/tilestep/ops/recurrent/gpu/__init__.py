"""The recurrence on a GPU, for any cell. Nothing imports this until a call has tensors on one."""
