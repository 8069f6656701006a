"""Recurrent networks: cells, and the schedules that run any of them."""
