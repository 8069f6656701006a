"""Huawei's Ascend NPUs: the IR becomes PTO tile instructions, which are placed, synchronised, simulated and printed."""
