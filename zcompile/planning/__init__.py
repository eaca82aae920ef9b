"""From a recorded step and a memory budget to a plan. Pure functions: nothing here communicates or holds a weight."""
