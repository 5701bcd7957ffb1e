"""The arguments and methods of TRL 1.12's PPO, over the online loop."""
