"""Schedules for Ascend NPUs."""
