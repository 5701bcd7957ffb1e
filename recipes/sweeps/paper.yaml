# The paper's scaling result: three sizes by four seeds. Each run was made for 8 GPUs of 80 GB.
recipes: [pythia-1b, pythia-2.8b, pythia-6.9b]
seeds: [44413, 55513, 66613, 77713]
