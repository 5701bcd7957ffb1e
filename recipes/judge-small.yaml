# A free judge for summaries, trained on human comparisons on two CPU cores. Use it as trained:runs/judge-small/judge.
model: EleutherAI/pythia-14m
stages: [judge]

data:
  comparisons: vwxyzjn/summarize_from_feedback_oai_preprocessing_1706381144

judge:
  bf16: false  # bf16 wrecks the small Pythias
  learning_rate: 1.0e-4
  warmup_steps: 10
  max_grad_norm: 1.0
  global_batch_size: 32
  max_train_rows: 5000
  max_eval_rows: 600
