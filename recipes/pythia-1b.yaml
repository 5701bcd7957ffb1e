# The paper's 1B run, with its exact values. It was made for 8 GPUs of 80 GB.
model: EleutherAI/pythia-1b-deduped
seed: 44413  # the paper's others are 55513, 66613 and 77713
stages: [sft, reward, ppo, dpo, eval]

data:
  completions: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144
  comparisons: vwxyzjn/summarize_from_feedback_oai_preprocessing_1706381144
  max_query_length: 512
  truncation: paragraph
  leading_space: true
  append_eos: true
  max_completion_length: 53
  max_comparison_length: 169

trainer:  # for all four training stages
  learning_rate: 3.0e-6
  adam_epsilon: 1.0e-5
  weight_decay: 0.01
  decay_all_parameters: true
  max_grad_norm: 0.0
  warmup_steps: 0
  bf16: auto  # wherever the device is faster with it; the weights stay fp32
  torch_compile: auto  # on NVIDIA GPUs from Ampere on
  disable_dropout: true
  dedicated_pad_token: true

sft:
  num_train_epochs: 1
  global_batch_size: 128
  lr_scheduler_type: cosine
  max_length: 562
  completion_only_loss: false
  loss_average: sequence

reward:
  num_train_epochs: 1
  global_batch_size: 64
  lr_scheduler_type: cosine
  max_length: 638
  head_init: scaled_normal
  score_at_eos: true
  center_rewards: true
  group_by_prompt: false

ppo:
  total_episodes: 1000000
  global_batch_size: 512
  lr_scheduler_type: linear
  num_generations: 1
  num_ppo_epochs: 4
  num_mini_batches: 1
  response_length: 53
  temperature: 0.7
  stop_token: eos  # under a reward model, a response without one gets `missing_eos_score`, the paper's -1
  value_init: reward
  kl_coef: 0.05
  gamma: 1.0
  lam: 0.95
  cliprange_value: 0.2
  vf_coef: 0.1
  whiten_rewards: false
  whitening_variance: population
  # The paper's code whitens per GPU and averages per micro-batch, which ties its result to the hardware.
  whitening_scope: global
  # `whiten_advantages` is true, `loss_average` minibatch and `cliprange` 0.2. Unstated, they follow another algorithm.

dpo:
  num_train_epochs: 1
  global_batch_size: 64
  lr_scheduler_type: cosine
  max_length: 638
  beta: 0.05
  group_by_prompt: false

eval:
  temperature: 0.01
  # No judge is asked unless you name one. The paper's model, gpt-3.5-turbo-0125, has been retired, but its protocol is:
  # judge: openai:MODEL
  # judge_mode: nplus
