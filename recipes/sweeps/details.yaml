# The paper's 1B run, and then with one detail changed at a time.
recipes: [pythia-1b]
each:
  data.leading_space: false         # 3
  trainer.dedicated_pad_token: false  # 3
  trainer.disable_dropout: false    # 7; Pythia has none, so this is for other models
  sft.completion_only_loss: true    # 9
  sft.loss_average: token           # 9
  reward.head_init: default         # 11
  reward.center_rewards: false      # 15
  ppo.value_init: policy            # 22
  ppo.missing_eos_score: null       # 23
  ppo.whiten_rewards: true          # 24
  ppo.whiten_advantages: false      # 25
