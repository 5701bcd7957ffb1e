"""The SFT, reward, DPO and PPO trainers, each with its config."""
