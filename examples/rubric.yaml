# A small chat model summarises the bundled posts, and a served judge grades it by criteria.yaml. No value is tuned.
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: [rl, eval]
rewards:
  - {from: "openai:MODEL", rubric: examples/criteria.yaml, name: rubric}
measures:
  - {from: "trl_tldr.rewards:relevance", args: {model: sentence-transformers/all-MiniLM-L6-v2, count_copies: true}}

data:
  completions: bundled:summaries
  chat: true
  system_prompt: Summarise the post.

rl:
  kind: ppo
  advantage_estimator: grpo
  num_generations: 4
  global_batch_size: 32
  total_episodes: 128
  num_ppo_epochs: 1
  response_length: 64
  learning_rate: 3.0e-5
  adam_epsilon: 1.0e-8
  num_sample_generations: 0

eval:
  pool_size: null
