"""The tile IR: typed values, operations drawn from one table, and structured control flow."""
