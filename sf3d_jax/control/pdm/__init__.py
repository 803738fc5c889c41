"""PDM-Closed (Dauner, Hallgarten, Geiger and Chitta, 2023). `planner.py` lists the stages.

Arrays are `[proposal, vehicle, *batch]`, optionally with a leading time or neighbor axis.
"""
